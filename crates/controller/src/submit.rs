//! Turns requests into ops. Only a request that is wrong in itself is refused here. One that reads
//! a failed array or needs a lost worker is accepted, and its results hold the error.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_array::{ArraySpec, DeviceList, Tiling};
use byway_protocol::{
    BufferId, Error, Handle, HostPart, INLINE_BYTES, NewBuffer, OpId, Part, ProgramId, Result,
    SessionId, Shards, Upload, Work, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::buffers::BufferSpec;
use crate::ops::{Kind, Op, OpSpec, TaskPayload};
use crate::placement::WorkerSet;
use crate::{Action, Array, Bodies, Controller, FeatureTask, Response};

/// How long a program may have taken lately for its end to count as imminent.
const BRIEF_MICROS: u64 = 500;

impl Controller {
    /// The workers that hold these devices. It is remembered, which changes no decision.
    pub fn workers_of(&mut self, devices: &DeviceList) -> Result<WorkerSet> {
        Ok(self.placements.of(devices)?.workers.clone())
    }

    /// Queues one run of a loaded program. `stream` stands for the client's thread that asks.
    pub(crate) fn launch(
        &mut self,
        session: SessionId,
        stream: u64,
        program: ProgramId,
        args: Vec<Array>,
    ) -> Result<(OpId, Vec<Array>)> {
        let loaded =
            self.programs.get(&program).ok_or_else(|| Error::invalid("no such program"))?;
        let (signature, placement) = (&loaded.program.signature, loaded.placement.clone());
        let (name, wanted) = (&signature.name, signature.parameters.len());
        if args.len() != wanted {
            return Err(Error::invalid(format!(
                "{name} takes {wanted} arguments, not {}",
                args.len()
            )));
        }
        // XLA only compares sizes, and would run on a wrong dtype of the same width.
        for (index, (arg, port)) in args.iter().zip(&signature.parameters).enumerate() {
            let refuse = |have: String, want: String| {
                Err(Error::invalid(format!("argument {index} of {name} {have}, not {want}")))
            };
            if *arg.spec.devices() != placement.devices {
                let have = format!("is on devices {:?}", arg.spec.devices());
                return refuse(have, format!("{:?}", placement.devices));
            }
            let buffers = match &arg.shards {
                Shards::Whole(_) => 1,
                Shards::Picked(picks) => picks.len(),
            };
            for shard in 0..buffers {
                let have = &self.buffers.held(arg.shard(shard).buffer).spec;
                if have.dtype != port.spec.dtype || have.shape != port.spec.shape {
                    return refuse(format!("has shards of {have}"), port.spec.to_string());
                }
            }
        }
        let results = loaded.results.clone();
        let op_spec = OpSpec {
            label: loaded.label.clone(),
            workers: placement.workers.clone(),
            inputs: args.into_iter().map(|arg| arg.shards).collect(),
            outputs: loaded.forms.clone(),
            kind: Kind::Launch { program, stream, collective: signature.collective, placement },
            payload: TaskPayload::None,
        };
        self.retain_program(program);
        Ok(self.enqueue_with_results(session, op_spec, results.iter().cloned()))
    }

    /// Queues an upload and binds its handle, to the error if it is refused.
    pub(crate) fn upload(&mut self, session: SessionId, upload: Upload) -> Result<()> {
        let Upload { result, spec, parts } = upload;
        let array = self.upload_parts(session, spec, parts);
        self.bind(session, &[result], array)
    }

    /// Queues an upload. If it is refused, its host buffers are thrown away.
    pub(crate) fn upload_parts(
        &mut self,
        session: SessionId,
        spec: ArraySpec,
        parts: Vec<HostPart>,
    ) -> Result<Vec<Array>> {
        let host_buffers = parts.iter().map(|part| part.host_buffer).collect();
        let array = self.queue_upload(session, spec, parts);
        if array.is_err() {
            self.actions.push_back(Action::Discard(session, host_buffers));
        }
        array
    }

    fn queue_upload(
        &mut self,
        session: SessionId,
        spec: ArraySpec,
        host_parts: Vec<HostPart>,
    ) -> Result<Vec<Array>> {
        let (mut routes, mut covered) = (Vec::new(), Vec::new());
        let mut parts = BTreeMap::<WorkerId, Vec<Part>>::new();
        for (HostPart { host_buffer, devices, strides }, number) in host_parts.into_iter().zip(0..)
        {
            routes.push((host_buffer, self.workers_of(&DeviceList::new(devices.clone())?)?));
            for &device in &devices {
                let own = parts.entry(self.placements.home(device)).or_default();
                match own.last_mut().filter(|part| part.number == number) {
                    Some(part) => part.devices.push(device),
                    None => {
                        own.push(Part { number, devices: vec![device], strides: strides.clone() })
                    }
                }
            }
            covered.extend(devices);
        }
        let placement = self.placements.of(spec.devices())?;
        let mut wanted = spec.devices().to_vec();
        covered.sort_unstable();
        wanted.sort_unstable();
        if covered != wanted {
            return Err(Error::invalid("the host buffers do not give each shard one value"));
        }
        let op_spec = OpSpec {
            label: "upload".into(),
            workers: placement.workers.clone(),
            inputs: Vec::new(),
            outputs: [Arc::new(BufferSpec {
                placement,
                spec: spec.shard_spec()?,
                origin: "an upload".into(),
            })]
            .into(),
            kind: Kind::Upload { unsent: routes.len(), parts: routes, is_repeat: false },
            payload: TaskPayload::Each(
                parts.into_values().map(|parts| Work::Upload { parts }).collect(),
            ),
        };
        Ok(self.enqueue_with_results(session, op_spec, [Arc::new(spec)]).1)
    }

    /// Queues the download of a single shard, or of one replica. Its worker will offer the bytes.
    pub(crate) fn download(
        &mut self,
        session: SessionId,
        handle: Handle,
        shard: Option<u32>,
        strides: Option<Vec<usize>>,
    ) -> Result<Response> {
        let array = self.arrays(session, &[handle])?.remove(0);
        let is_small = array.spec.shard_spec().is_ok_and(|shard| shard.bytes() <= INLINE_BYTES);
        let is_soon = is_small && self.is_nearly_idle(session);
        let shards = array.spec.devices().len();
        if shard.is_none() && shards > 1 && array.spec.sharding().tiling != Tiling::Replicated {
            return Err(Error::invalid("a partitioned array is downloaded shard by shard"));
        }
        let number = shard.unwrap_or(0) as usize;
        if number >= shards {
            return Err(Error::invalid(format!(
                "an array of {shards} shards has no shard {number}"
            )));
        }
        let shard = array.shard(number);
        let op_spec = OpSpec {
            label: "download".into(),
            workers: Arc::new([self.placements.home(shard.device)]),
            inputs: vec![self.pick(vec![shard])],
            outputs: Arc::default(),
            kind: Kind::Download,
            payload: TaskPayload::Shared(Work::Download { strides }),
        };
        let op = self.enqueue(session, op_spec);
        Ok(Response::Downloading { op, is_imminent: is_soon && self.ops.live[&op].error.is_none() })
    }

    /// Whether all that a session waits for is one brief program, which cannot call back into it.
    fn is_nearly_idle(&self, session: SessionId) -> bool {
        let is_brief = |op: &Op| match op.kind {
            Kind::Launch { program, collective: false, .. } if op.error.is_none() => {
                let loaded = &self.programs[&program];
                loaded.program.callbacks.is_none()
                    && loaded.micros.is_some_and(|m| m < BRIEF_MICROS)
            }
            _ => false,
        };
        // Another session's work may stand in the way.
        self.ops.live.len() <= 1
            && self.ops.live.values().all(|op| op.session == session && is_brief(op))
    }

    /// Queues a task for a feature of the workers.
    pub(crate) fn run_feature(
        &mut self,
        session: SessionId,
        task: FeatureTask,
        inputs: Vec<Array>,
    ) -> Result<(OpId, Vec<Array>)> {
        let FeatureTask { feature, label, bodies, outputs, lane, rerun, .. } = task;
        let work = |body| Work::Feature { name: feature.clone(), body, lane };
        let (workers, payload) = match bodies {
            Bodies::Shared(devices, body) => {
                (self.workers_of(&devices)?, TaskPayload::Shared(work(body)))
            }
            Bodies::Each(bodies) => {
                let workers: WorkerSet = bodies.keys().copied().collect();
                (workers, TaskPayload::Each(bodies.into_values().map(work).collect()))
            }
        };
        if workers.last().is_none_or(|last| last.index() >= self.workers.len()) {
            return Err(Error::invalid(format!(
                "{label} names no worker, or one that does not exist"
            )));
        }
        let mut buffers = Vec::with_capacity(outputs.len());
        let mut forms = FxHashMap::<_, Arc<BufferSpec>>::default();
        for spec in &outputs {
            if let Some(form) = forms.get(&Arc::as_ptr(spec)) {
                buffers.push(form.clone());
                continue;
            }
            let placement = self.placements.of(spec.devices())?;
            if placement.workers.iter().any(|worker| workers.binary_search(worker).is_err()) {
                return Err(Error::invalid(format!("{label} has a result where it does not run")));
            }
            let form =
                Arc::new(BufferSpec { placement, spec: spec.shard_spec()?, origin: label.clone() });
            forms.insert(Arc::as_ptr(spec), form.clone());
            buffers.push(form);
        }
        let inputs = inputs.into_iter().map(|input| input.shards).collect();
        let op_spec = OpSpec {
            label,
            workers,
            inputs,
            outputs: buffers.into(),
            kind: Kind::Feature { lane, rerun },
            payload,
        };
        Ok(self.enqueue_with_results(session, op_spec, outputs))
    }

    pub(crate) fn enqueue_with_results(
        &mut self,
        session: SessionId,
        op_spec: OpSpec,
        specs: impl IntoIterator<Item = Arc<ArraySpec>>,
    ) -> (OpId, Vec<Array>) {
        let first = self.buffers.next_id();
        let array = |(n, spec)| Array { spec, shards: Shards::Whole(first.nth(n)) };
        (self.enqueue(session, op_spec), specs.into_iter().enumerate().map(array).collect())
    }

    /// How a task's outputs are described to its workers.
    pub(crate) fn describe(&self, ids: impl Iterator<Item = BufferId>) -> Vec<Arc<NewBuffer>> {
        let mut known = FxHashMap::default();
        let describe = |form: &BufferSpec| {
            let new =
                || NewBuffer { devices: form.placement.devices.clone(), spec: form.spec.clone() };
            known.entry(std::ptr::from_ref(form)).or_insert_with(|| Arc::new(new())).clone()
        };
        ids.map(|id| self.buffers.held(id)).map(describe).collect()
    }
}
