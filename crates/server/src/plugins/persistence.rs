//! The persistence requests of pathwaysutils and Orbax: each worker saves or restores its shards.
//!
//! The client package adds fields of its own. They are all optional, and are marked below.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Weak};
use std::time::Duration;

use byway_array::{ArraySpec, DType, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_checkpoint::{CheckpointTask, FEATURE, Format, Placed, REPORT_BYTES, Source, Work};
use byway_controller::{Bodies, Effect, FeatureTask, Plan, Rerun, Value};
use byway_ifrt::tiling_from_hlo;
use byway_protocol::{Error, Result, Topology, WorkerId, encode};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::{Context, Devices, FinalStep, Planner, from_base64};
use crate::state::secret;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Request {
    #[serde(alias = "write_requests", alias = "read_requests")]
    entries: Vec<Entry>,
    /// Ours.
    format: Format,
    /// Ours.
    source: Source,
    /// Ours: asks for a last result with a row of metrics for each device's worker.
    report: bool,
}

#[derive(Deserialize)]
pub struct Entry {
    b64_location: String,
    b64_name: String,
    #[serde(default)]
    b64_hlo_sharding_string: String,
    shape: Dimensions,
    devices: Devices,
    timeout: Option<Timeout>,
    /// Ours, like all that follow: the type to store or to restore as, by its name in NumPy.
    dtype: Option<String>,
    memory_kind: Option<String>,
    chunk_bytes: Option<usize>,
    #[serde(default)]
    resize: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Dimensions {
    Bare(Shape),
    Typed { xla_primitive_type_str: String, dimensions: Shape },
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Timeout {
    seconds: u64,
    nanos: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Save,
    Restore,
}

/// For each location that is being saved to, the one worker that commits there. It does so for one
/// program at a time, so that none loses what another has added to the index.
#[derive(Clone, Default)]
pub struct Committers(Arc<Mutex<FxHashMap<String, Weak<WorkerId>>>>);

struct Persistence {
    committers: Committers,
    direction: Direction,
    location: String,
    timeout: Duration,
    devices: DeviceList,
    arrays: Vec<Item>,
    format: Format,
    source: Source,
    report: Option<Arc<ArraySpec>>,
}

struct Item {
    name: String,
    dtype: Option<DType>,
    shape: Shape,
    sharding: Sharding,
    chunk_bytes: Option<usize>,
    resize: bool,
}

/// The older form of a request, which has one array.
pub fn single(entry: Entry) -> Request {
    Request { entries: vec![entry], ..Request::default() }
}

fn compile(
    direction: Direction,
    request: Request,
    committers: Committers,
) -> Result<Box<dyn Planner>> {
    let Request { entries, format, source, report } = request;
    let first = entries.first().ok_or_else(|| Error::invalid("the request names no array"))?;
    if entries.iter().any(|entry| entry.b64_location != first.b64_location) {
        return Err(Error::invalid("the arrays of one request must share a location"));
    }
    let timeouts = entries.iter().filter_map(|entry| entry.timeout.as_ref());
    let timeouts = timeouts
        .map(|t| Duration::from_secs(t.seconds).saturating_add(Duration::from_nanos(t.nanos)));
    let everywhere = entries.iter().flat_map(|entry| entry.devices.device_ids.iter().copied());
    let everywhere = Devices { device_ids: Vec::from_iter(BTreeSet::from_iter(everywhere)) };
    Ok(Box::new(Persistence {
        committers,
        direction,
        location: text(&first.b64_location)?,
        timeout: timeouts.filter(|timeout| !timeout.is_zero()).min().unwrap_or(DEFAULT_TIMEOUT),
        arrays: entries.iter().map(Entry::item).collect::<Result<_>>()?,
        report: report.then(|| report_spec(&everywhere.list()?)).transpose()?,
        devices: first.devices.list()?,
        format,
        source,
    }))
}

fn text(base64: &str) -> Result<String> {
    String::from_utf8(from_base64(base64)?).map_err(|_| Error::invalid("names must be UTF-8"))
}

fn report_spec(devices: &DeviceList) -> Result<Arc<ArraySpec>> {
    let rows = Vec::from_iter(0..devices.len() as u32);
    let tiling = Tiling::grid(Shape::new(vec![rows.len(), 1])?, &rows)?;
    let sharding = Sharding { devices: devices.clone(), memory: MemoryKind::Device, tiling };
    Ok(Arc::new(ArraySpec::new(DType::U8, Shape::new(vec![rows.len(), REPORT_BYTES])?, sharding)?))
}

impl Entry {
    fn item(&self) -> Result<Item> {
        let (xla_name, shape) = match &self.shape {
            Dimensions::Bare(shape) => (None, shape),
            Dimensions::Typed { xla_primitive_type_str, dimensions } => {
                (Some(xla_primitive_type_str), dimensions)
            }
        };
        let dtype = self.dtype.as_ref().or(xla_name).map(|name| {
            // Our variants have XLA's names, but for one.
            let in_xla = DType::ALL.iter().copied().find(|dtype| format!("{dtype:?}") == *name);
            let known =
                DType::from_name(name).or(in_xla).or((name == "PRED").then_some(DType::Bool));
            known.ok_or_else(|| Error::invalid(format!("unknown dtype {name:?}")))
        });
        let devices = self.devices.list()?;
        let hlo = from_base64(&self.b64_hlo_sharding_string)?;
        let tiling = tiling_from_hlo(&hlo, shape, devices.len())?;
        let memory = MemoryKind::from_name(self.memory_kind.as_deref().unwrap_or_default())?;
        Ok(Item {
            name: text(&self.b64_name)?,
            dtype: dtype.transpose()?,
            shape: shape.clone(),
            sharding: Sharding { devices, memory, tiling },
            chunk_bytes: self.chunk_bytes,
            resize: self.resize,
        })
    }
}

impl Item {
    /// Its type as the argument of a save, or else as the result of a restore.
    fn spec(&self, arg: Option<&Value>) -> Result<Arc<ArraySpec>> {
        let given = arg.map(|arg| arg.spec());
        let dtype = given.map(|given| given.dtype()).or(self.dtype);
        let dtype = dtype.ok_or_else(|| Error::invalid("the request gives no dtype"))?;
        let spec = ArraySpec::new(dtype, self.shape.clone(), self.sharding.clone())?;
        let shard = spec.shard_spec()?.shape;
        let differs = |given: &Arc<ArraySpec>| {
            (given.shape(), given.devices()) != (spec.shape(), spec.devices())
                || given.shard_spec().is_ok_and(|given| given.shape != shard)
        };
        match given.is_some_and(differs) {
            true => Err(Error::invalid("it is not sharded or shaped as the request says")),
            false => Ok(Arc::new(spec)),
        }
    }

    fn place(&self, spec: &ArraySpec, topology: &Topology) -> Result<Placed> {
        let shard = |(n, &device)| Some((spec.region(n)?, device, topology.worker(device)?));
        let shards = spec.devices().iter().enumerate().map(shard).collect::<Option<_>>();
        Ok(Placed {
            name: self.name.clone(),
            dtype: spec.dtype(),
            shape: self.shape.clone(),
            shards: shards.ok_or_else(|| Error::invalid("a shard has no place in the cluster"))?,
            store_as: self.dtype,
            chunk_bytes: self.chunk_bytes,
            resize: self.resize,
        })
    }
}

impl Committers {
    pub fn save(&self, request: Request) -> Result<Box<dyn Planner>> {
        compile(Direction::Save, request, self.clone())
    }

    pub fn restore(&self, request: Request) -> Result<Box<dyn Planner>> {
        compile(Direction::Restore, request, self.clone())
    }

    /// The location's committer stays the same for as long as a result of this is held.
    fn choose(&self, location: &str, candidate: WorkerId) -> Arc<WorkerId> {
        let mut all = self.0.lock();
        all.retain(|_, committer| committer.strong_count() > 0);
        let chosen = all.get(location).and_then(Weak::upgrade).unwrap_or(Arc::new(candidate));
        all.insert(location.into(), Arc::downgrade(&chosen));
        chosen
    }
}

impl Planner for Persistence {
    fn name(&self) -> String {
        match self.direction {
            Direction::Save => format!("saving to {}", self.location),
            Direction::Restore => format!("restoring from {}", self.location),
        }
    }

    fn devices(&self) -> DeviceList {
        self.devices.clone()
    }

    fn plan(&self, context: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep> {
        self.queue(context, plan, args).map_err(|error| error.context(self.name()))
    }
}

impl Persistence {
    fn queue(&self, context: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep> {
        let saves = self.direction == Direction::Save;
        let wanted = if saves { self.arrays.len() } else { 0 };
        if args.len() != wanted {
            return Err(Error::invalid(format!("it takes {wanted} arrays, not {}", args.len())));
        }
        let topology = context.core.controller().topology();
        let place = |(n, item): (usize, &Item)| {
            let placed =
                item.spec(args.get(n)).and_then(|spec| Ok((item.place(&spec, topology)?, spec)));
            placed.map_err(|error| error.context(format_args!("array {:?}", item.name)))
        };
        let (arrays, specs): (Vec<_>, Vec<_>) =
            self.arrays.iter().enumerate().map(place).collect::<Result<_>>()?;
        let folder = self.location.trim_end_matches('/');
        let first = context.core.workers_of(&self.devices)?[0];
        let committer = saves.then(|| self.committers.choose(folder, first));
        let body = |work| {
            let (location, report) = (self.location.clone(), self.report.is_some());
            encode(&CheckpointTask { location, timeout: self.timeout, report, work })
        };
        let bodies = match &committer {
            Some(committer) => {
                let saves =
                    byway_checkpoint::plan_save(&arrays, &self.format, **committer, secret())?;
                saves.into_iter().map(|(worker, save)| (worker, body(Work::Save(save)))).collect()
            }
            None => {
                let loads = byway_checkpoint::plan_load(&arrays, self.source);
                loads.into_iter().map(|(worker, load)| (worker, body(Work::Load(load)))).collect()
            }
        };
        let label = self.name();
        plan.effect = saves.then_some(Effect::Save);
        plan.results = plan.task(FeatureTask {
            feature: FEATURE.into(),
            label: label.as_str().into(),
            bodies: Bodies::Each(bodies),
            inputs: args,
            outputs: specs.into_iter().filter(|_| !saves).chain(self.report.clone()).collect(),
            lane: saves.then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(folder)),
            rerun: if saves { Rerun::UnlessFinished } else { Rerun::WhileStored },
        });
        Ok(FinalStep::Persistence { label, _committer: committer })
    }
}
