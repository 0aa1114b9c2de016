//! Turns requests into ops. Only a request that is wrong in itself is refused here. One that reads
//! a failed array or needs a lost worker is accepted, and its results hold the error.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{ArraySpec, DeviceList, Tiling};
use byway_link::{
    BufferId, Error, NewBuffer, OpId, Part, ProgramId, Result, SessionId, Shards, Work, WorkerId,
};
use rustc_hash::FxHashMap;

use crate::buffers::Form;
use crate::ops::{Draft, Kind, Orders};
use crate::placement::WorkerSet;
use crate::{Array, Controller};

/// A task for one of the workers' features.
#[derive(Debug)]
pub struct FeatureTask {
    /// The feature's name.
    pub feature: String,
    /// What status calls the task.
    pub label: Arc<str>,
    /// Who runs it, and with what instructions.
    pub bodies: Bodies,
    /// What it reads. A worker sees only its own shards.
    pub inputs: Vec<Array>,
    /// What it makes. Each worker that has one of these devices must run it.
    pub outputs: Vec<Arc<ArraySpec>>,
    /// Tasks of one session that name the same lane run one after the other.
    pub lane: Option<u64>,
}

/// The instructions of a [`FeatureTask`].
#[derive(Debug)]
pub enum Bodies {
    /// The same for the workers of all these devices.
    Shared(DeviceList, Bytes),
    /// Its own for each of these workers.
    Each(std::collections::BTreeMap<WorkerId, Bytes>),
}

impl Controller {
    /// The workers that hold these devices.
    pub fn workers_of(&mut self, devices: &DeviceList) -> Result<WorkerSet> {
        Ok(self.placements.of(devices)?.workers.clone())
    }

    /// Queues one run of a loaded program. `stream` stands for the client's thread that asks.
    pub fn launch(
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
        let draft = Draft {
            label: loaded.label.clone(),
            workers: placement.workers.clone(),
            inputs: args.into_iter().map(|arg| arg.shards).collect(),
            outputs: loaded.forms.clone(),
            kind: Kind::Launch { program, stream, collective: signature.collective, placement },
            orders: Orders::None,
        };
        self.retain_program(program);
        Ok(self.enqueue_with_results(session, draft, results.iter().cloned()))
    }

    /// Queues an upload, whose bytes the caller sends on [`Action::Feed`](crate::Action::Feed).
    pub fn upload(
        &mut self,
        session: SessionId,
        spec: ArraySpec,
        parts: Vec<Part>,
    ) -> Result<(OpId, Array)> {
        let placement = self.placements.of(spec.devices())?;
        let mut covered: Vec<_> = parts.iter().flat_map(|part| part.devices.clone()).collect();
        let mut wanted = spec.devices().to_vec();
        covered.sort_unstable();
        wanted.sort_unstable();
        if covered != wanted || parts.iter().any(|part| part.devices.is_empty()) {
            return Err(Error::invalid("the host buffers do not give each shard one value"));
        }
        let draft = Draft {
            label: "upload".into(),
            workers: placement.workers.clone(),
            inputs: Vec::new(),
            outputs: vec![Arc::new(Form { placement, spec: spec.shard_spec()? })],
            kind: Kind::Upload,
            orders: Orders::Shared(Work::Upload { parts }),
        };
        let (op, mut arrays) = self.enqueue_with_results(session, draft, [Arc::new(spec)]);
        Ok((op, arrays.remove(0)))
    }

    /// Queues the download of a single shard, or of one replica. Its worker will offer the bytes.
    pub fn download(
        &mut self,
        session: SessionId,
        array: &Array,
        strides: Option<Vec<usize>>,
    ) -> Result<OpId> {
        if array.spec.devices().len() > 1 && array.spec.sharding().tiling != Tiling::Replicated {
            return Err(Error::invalid("a partitioned array is downloaded shard by shard"));
        }
        let shard = array.shard(0);
        let draft = Draft {
            label: "download".into(),
            workers: Arc::new([self.placements.home(shard.device)]),
            inputs: vec![self.pick(vec![shard])],
            outputs: Vec::new(),
            kind: Kind::Download,
            orders: Orders::Shared(Work::Download { strides }),
        };
        Ok(self.enqueue(session, draft))
    }

    /// Queues a task for a feature of the workers.
    pub fn run_feature(
        &mut self,
        session: SessionId,
        task: FeatureTask,
    ) -> Result<(OpId, Vec<Array>)> {
        let FeatureTask { feature, label, bodies, inputs, outputs, lane } = task;
        let work = |body| Work::Feature { name: feature.clone(), body, lane };
        let (workers, orders) = match bodies {
            Bodies::Shared(devices, body) => {
                (self.workers_of(&devices)?, Orders::Shared(work(body)))
            }
            Bodies::Each(bodies) => {
                let workers: WorkerSet = bodies.keys().copied().collect();
                (workers, Orders::Each(bodies.into_values().map(work).collect()))
            }
        };
        if workers.last().is_none_or(|last| last.index() >= self.workers.len()) {
            return Err(Error::invalid(format!(
                "{label} names no worker, or one that does not exist"
            )));
        }
        let mut buffers = Vec::with_capacity(outputs.len());
        let mut forms = FxHashMap::<_, Arc<Form>>::default();
        for spec in &outputs {
            if let Some(form) = forms.get(&Arc::as_ptr(spec)) {
                buffers.push(form.clone());
                continue;
            }
            let placement = self.placements.of(spec.devices())?;
            if placement.workers.iter().any(|worker| workers.binary_search(worker).is_err()) {
                return Err(Error::invalid(format!("{label} has a result where it does not run")));
            }
            let form = Arc::new(Form { placement, spec: spec.shard_spec()? });
            forms.insert(Arc::as_ptr(spec), form.clone());
            buffers.push(form);
        }
        let inputs = inputs.into_iter().map(|input| input.shards).collect();
        let draft = Draft {
            label,
            workers,
            inputs,
            outputs: buffers,
            kind: Kind::Feature { lane },
            orders,
        };
        Ok(self.enqueue_with_results(session, draft, outputs))
    }

    pub(crate) fn enqueue_with_results(
        &mut self,
        session: SessionId,
        draft: Draft,
        specs: impl IntoIterator<Item = Arc<ArraySpec>>,
    ) -> (OpId, Vec<Array>) {
        let first = self.buffers.next_id();
        let array = |(n, spec)| Array { spec, shards: Shards::Whole(first.nth(n)) };
        (self.enqueue(session, draft), specs.into_iter().enumerate().map(array).collect())
    }

    /// How a task's outputs are described to its workers.
    pub(crate) fn describe(&self, ids: impl Iterator<Item = BufferId>) -> Vec<Arc<NewBuffer>> {
        let mut known = FxHashMap::default();
        let describe = |form: &Form| {
            let new =
                || NewBuffer { devices: form.placement.devices.clone(), spec: form.spec.clone() };
            known.entry(std::ptr::from_ref(form)).or_insert_with(|| Arc::new(new())).clone()
        };
        ids.map(|id| self.buffers.held(id)).map(describe).collect()
    }
}
