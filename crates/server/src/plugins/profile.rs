//! `pathwaysutils.profiling`: a program whose first run starts a trace, and whose second stops it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_controller::{Bodies, FeatureTask, Plan, Rerun};
use byway_ifrt::{Cluster, encode_strings};
use byway_profile::{FEATURE, Folder, Options, Setting};
use byway_protocol::{Code, Error, Result, WorkerId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::{Context, Devices, FinalStep, Planner, parse, snake_case};
use crate::driver::Driver;
use crate::observe::{Scope, Trace, Tracer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    trace_location: String,
    #[serde(default)]
    max_num_hosts: i64,
    #[serde(default)]
    include_resource_managers: bool,
    #[serde(default)]
    max_duration_secs: f64,
    devices: Option<Devices>,
    xprof_trace_options: Option<XprofOptions>,
    /// A start always blocks.
    #[serde(rename = "block_until_start")]
    _block_until_start: Option<IgnoredAny>,
    /// For a tracer that only Google's server has.
    #[serde(rename = "trace_options")]
    _trace_options: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct XprofOptions {
    /// The same as `trace_location`.
    #[serde(rename = "trace_directory")]
    _trace_directory: Option<IgnoredAny>,
    #[serde(rename = "block_until_start")]
    _block_until_start: Option<IgnoredAny>,
    trace_session_name: Option<String>,
    host_trace_level: Option<u32>,
    pw_trace_options: PathwaysOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PathwaysOptions {
    enable_python_tracer: bool,
    /// Its keys are the user's, so it is read from the request as it came.
    #[serde(rename = "advanced_configuration")]
    _advanced_configuration: Option<IgnoredAny>,
}

/// Where a run is told how it ended.
type Run = oneshot::Sender<Result<()>>;

struct Program {
    device: DeviceList,
    /// The client expects one result exactly when it has sent `xprofTraceOptions`.
    result: Option<Arc<ArraySpec>>,
    runs: mpsc::Sender<Run>,
}

pub fn compile(
    driver: &Driver,
    tracer: &Tracer,
    cluster: &Cluster,
    key: &str,
    raw: &Value,
) -> Result<Box<dyn Planner>> {
    let request: Request = parse(key, raw)?;
    let device = DeviceList::new(vec![cluster.devices[0].id])?;
    let sharding = Sharding {
        devices: device.clone(),
        memory: MemoryKind::Device,
        tiling: Tiling::Replicated,
    };
    let spec = Arc::new(ArraySpec::new(DType::String, Shape::new(vec![1])?, sharding)?);
    let result = request.xprof_trace_options.is_some().then_some(spec);
    let mut workers: Vec<WorkerId> = match &request.devices {
        Some(devices) => driver.update(|core| core.workers_of(&devices.list()?))?.to_vec(),
        None => (0..driver.options().cluster.workers).map(WorkerId).collect(),
    };
    if request.max_num_hosts > 0 {
        let up = driver.up_workers();
        workers.sort_by_key(|worker| up.binary_search(worker).is_err());
        workers.truncate(request.max_num_hosts as usize);
    }
    if request.max_duration_secs < 0.0 || request.trace_location.is_empty() {
        let message = format!("{key} needs a traceLocation, and maxDurationSecs of 0 or more");
        return Err(Error::invalid(message));
    }
    let xprof = request.xprof_trace_options.unwrap_or_default();
    let defaults = Options::default();
    let options = Options {
        host_tracer_level: xprof.host_trace_level.unwrap_or(defaults.host_tracer_level),
        python_tracer_level: xprof.pw_trace_options.enable_python_tracer.into(),
        duration_ms: (request.max_duration_secs * 1e3).ceil() as u64,
        advanced_configuration: advanced_configuration(raw)?,
        ..defaults
    };
    let run = xprof.trace_session_name.filter(|name| !name.is_empty());
    let scope = Scope { options, workers, has_controller: request.include_resource_managers, run };
    let (runs, queue) = mpsc::channel(2);
    tokio::spawn(drive(tracer.clone(), request.trace_location, scope, queue));
    Ok(Box::new(Program { device, result, runs }))
}

impl Planner for Program {
    fn name(&self) -> String {
        "profile".into()
    }

    fn devices(&self) -> DeviceList {
        self.device.clone()
    }

    fn plan(
        &self,
        _: Context<'_>,
        plan: &mut Plan,
        _: Vec<byway_controller::Value>,
    ) -> Result<FinalStep> {
        let (run, outcome) = oneshot::channel();
        let _ = self.runs.try_send(run);
        if let Some(result) = &self.result {
            let body = encode_strings(vec![Default::default()]);
            plan.results = plan.task(FeatureTask {
                feature: FEATURE.into(),
                label: "profile".into(),
                bodies: Bodies::Shared(self.device.clone(), body),
                inputs: Vec::new(),
                outputs: vec![result.clone()],
                lane: None,
                rerun: Rerun::Always,
            });
        }
        Ok(FinalStep::Profile(outcome))
    }
}

/// The life of one program. If the client drops it, its trace ends and nothing is written.
async fn drive(tracer: Tracer, location: String, mut scope: Scope, mut runs: mpsc::Receiver<Run>) {
    let Some(first) = runs.recv().await else { return };
    let limit = scope.options.limit();
    let start = async {
        let folder = Folder::open(Path::new(&location), scope.run.take()).await?;
        scope.run = Some(folder.run().into());
        Ok((folder, tracer.start(scope).await?))
    };
    let (folder, trace) = match start.await {
        Ok(started) => started,
        Err(error) => return drop(first.send(Err(error))),
    };
    let _ = first.send(Ok(()));
    let (second, outcome) = match tokio::time::timeout(limit, runs.recv()).await {
        Ok(None) => return,
        Ok(second) => (second, save(trace, &folder).await),
        Err(_) => {
            let outcome = save(trace, &folder).await;
            (runs.recv().await, outcome)
        }
    };
    second.map(|second| second.send(outcome));
}

async fn save(trace: Trace, folder: &Folder) -> Result<()> {
    let (profile, has_lost) = trace.stop().await;
    profile.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    folder.write(profile.files).await?;
    if has_lost {
        let message = format!("{}; the other files are in {folder}", profile.warnings.join("; "));
        return Err(Error::new(Code::Aborted, message));
    }
    Ok(())
}

fn advanced_configuration(request: &Value) -> Result<BTreeMap<String, Setting>> {
    let path = ["xprof_trace_options", "pw_trace_options", "advanced_configuration"];
    let found = path.into_iter().try_fold(request, |parent, name| {
        parent.as_object()?.iter().find(|(key, _)| snake_case(key) == name).map(|entry| entry.1)
    });
    let setting = |(name, tagged): (&String, &Value)| {
        let entry = tagged.as_object().and_then(|tagged| tagged.iter().next());
        let setting = entry.and_then(|(tag, value)| match snake_case(tag).as_str() {
            "bool_value" => value.as_bool().map(Setting::Bool),
            "string_value" => value.as_str().map(|text| Setting::Text(text.into())),
            // Protobuf's JSON may quote a 64-bit number.
            "int64_value" | "int_value" => {
                value.as_i64().or_else(|| value.as_str()?.parse().ok()).map(Setting::Integer)
            }
            _ => None,
        });
        let malformed = || Error::invalid(format!("malformed setting {name:?}: {tagged}"));
        Ok((name.clone(), setting.ok_or_else(malformed)?))
    };
    found.and_then(Value::as_object).into_iter().flatten().map(setting).collect()
}
