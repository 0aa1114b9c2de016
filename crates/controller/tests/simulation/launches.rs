//! A session's launches and their programs, with the values that each must yield.

use std::sync::Arc;

use bytes::Bytes;
use byway_array::ArraySpec;
use byway_controller::{Executable, LEAST_RELAYED_BYTES, Request, Response};
use byway_protocol::{
    Callbacks, Code, Execute, Handle, Program, ShardLayout, Signature, WorkerId, XlaSource, decode,
    encode,
};

use crate::callbacks::{self, queue_of};
use crate::client::{Held, Turn};
use crate::fabric;
use crate::launcher::salt;
use crate::model::Traits;
use crate::requests::spec;

/// What is wrong with a program, which only the workers know. Such a program is launched once.
#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    None,
    /// It is not deterministic.
    Noisy,
    /// It kills this worker, or each that runs it.
    Lethal(Option<WorkerId>),
}

impl Quirk {
    pub fn of(program: &Program) -> Self {
        match &program.source.module[..] {
            [] => Self::None,
            b"noisy" => Self::Noisy,
            victim => Self::Lethal(decode(victim).unwrap()),
        }
    }

    pub fn kills(self, worker: WorkerId) -> bool {
        matches!(self, Self::Lethal(victim) if victim.is_none_or(|victim| victim == worker))
    }

    fn module(self) -> Bytes {
        match self {
            Self::None => Bytes::new(),
            Self::Noisy => "noisy".into(),
            Self::Lethal(victim) => encode(&victim),
        }
    }
}

impl Turn<'_> {
    pub fn launch(&mut self, first: &Held, held: &[Held], is_collective: bool) {
        let devices = first.array.spec().devices();
        let beside: Vec<_> = held.iter().filter(|h| h.array.spec().devices() == devices).collect();
        let mut args = vec![first];
        for _ in 0..self.fabric.rng.usize(..3) {
            args.extend(self.fabric.rng.choice(&beside));
        }
        let (executable, program) = self.program(&args, is_collective && devices.len() > 1);
        let signature = &program.signature;
        if self.fabric.rng.u8(..30) == 0 {
            self.launch_with_an_argument_too_many(executable, &args);
        }
        let (kept, consumed): (Vec<u32>, Vec<u32>) =
            signature.donated.iter().partition(|_| self.fabric.rng.u8(..4) == 0);
        // The client may leave the choice of the results' handles to the controller.
        let named = if self.fabric.rng.bool() { signature.results.len() } else { 0 };
        let mut run = self.run_of(executable, &args, named);
        run.keep = kept.into_iter().map(|position| position as i32).collect();
        run.stream = self.fabric.rng.u64(..=u64::from(self.fabric.recovers));
        let mut results = run.results.clone();
        let Response::Started { op: Some(op), handles } = self.ask(Request::Execute(run)) else {
            panic!("a launch has no op");
        };
        results.extend(handles.iter().flat_map(|new| &new.results).map(|(handle, _)| *handle));
        assert_eq!(results.len(), signature.results.len());
        let model = &self.server.model;
        let digest = |n: usize| {
            let worker = self.fabric.home(devices[n]);
            let calls =
                program.callbacks.iter().flat_map(|own| (0..own.count).map(move |n| (own, n)));
            let answers = calls.map(|(own, n)| callbacks::answer(own, op, worker, n)).collect();
            let inputs = args.iter().map(|arg| model.value(&arg.shards[n]));
            fabric::digest(salt(&program), inputs.chain([&answers]))
        };
        let mut digests: Vec<u64> = (0..devices.len()).map(digest).collect();
        if signature.collective {
            digests = vec![digests.iter().copied().fold(0, fabric::sum); devices.len()];
        }
        let result = |(index, handle): (usize, Handle)| {
            let len = signature.results[index].spec.shape[0];
            let value = |(&digest, &device)| {
                let device = (index > 0 || !signature.collective).then_some(device);
                fabric::result(digest, index, device, len)
            };
            (handle, digests.iter().zip(devices.iter()).map(value).collect())
        };
        let results = results.into_iter().enumerate().map(result).collect();
        let inputs = args.iter().flat_map(|arg| arg.shards.clone()).collect();
        let record = self.expect(op, self.fabric.homes(devices), inputs, results);
        let is_noisy = Quirk::of(&program) == Quirk::Noisy;
        let status = || self.server.controller.recovery_status(self.client.session);
        self.server.model.records[record].traits = Traits {
            noisy_since: is_noisy.then(|| status().snapshots),
            name: signature.name.clone(),
            callbacks: program.callbacks.clone(),
            has_side_effects: signature.has_side_effects,
            is_lethal: matches!(Quirk::of(&program), Quirk::Lethal(_)),
            counts: signature.counts,
            rerun: None,
        };
        for handle in consumed.into_iter().map(|position| args[position as usize].handle) {
            assert_eq!(self.ask(Request::IsDeleted(handle)), Response::Deleted(true));
            self.client.arrays.retain(|array| array.0 != handle);
            self.client.deleted.push(handle);
        }
    }

    fn launch_with_an_argument_too_many(&mut self, executable: Handle, args: &[&Held]) {
        let run = self.run_of(executable, &[args, &args[..1]].concat(), 0);
        let refusal = self.server.request_now(self.client.session, Request::Execute(run));
        assert_eq!(refusal.unwrap_err().code, Code::InvalidArgument);
        self.fabric.counters.count("run refused");
        for arg in args {
            let is_deleted = self.ask(Request::IsDeleted(arg.handle));
            assert_eq!(is_deleted, Response::Deleted(false), "a refused run took an argument");
        }
    }

    pub fn run_of(&mut self, executable: Handle, args: &[&Held], results: usize) -> Execute {
        Execute {
            ticket: Default::default(),
            executable,
            args: args.iter().map(|arg| arg.handle).collect(),
            keep: Vec::new(),
            results: self.client.new_handles(results),
            wants_status: false,
            status: None,
            stream: 0,
        }
    }

    /// A program that takes these arguments, and often one that has run before.
    fn program(&mut self, args: &[&Held], collective: bool) -> (Handle, Arc<Program>) {
        let devices = args[0].array.spec().devices().clone();
        let layout =
            |spec: &ArraySpec| ShardLayout { spec: spec.shard_spec().unwrap(), layout: None };
        let parameters: Vec<_> = args.iter().map(|arg| layout(arg.array.spec())).collect();
        let known = self.client.programs.iter().find(|(_, known)| {
            let Signature { parameters: theirs, collective: waits, .. } = &known.signature;
            known.source.devices == devices && *theirs == parameters && *waits == collective
        });
        let (known, quirk) = (known.cloned(), self.draw_quirk(&self.fabric.homes(&devices)));
        if let Some(known) = known.filter(|_| quirk == Quirk::None) {
            return known;
        }
        let (rng, width, effect) =
            (&mut self.fabric.rng, self.fabric.width, self.fabric.rates.effect);
        let result = |index| {
            let tiles = if collective && index == 0 { 1 } else { devices.len() };
            Arc::new(spec(devices.clone(), [2 * tiles, width], tiles))
        };
        let results: Vec<_> = (0..rng.usize(..=2)).map(result).collect();
        let signature = Signature {
            counts: rng.f64() < self.fabric.rates.counting,
            has_side_effects: rng.f64() < effect / 10.,
            name: rng.u64(..).to_string(),
            results: results.iter().map(|spec| layout(spec)).collect(),
            donated: (0..args.len() as u32).filter(|_| rng.u8(..3) == 0).collect(),
            parameters,
            collective,
            scratch_bytes: 0,
        };
        let queue = queue_of(self.client.session);
        let callbacks = (rng.f64() < effect).then(|| Callbacks {
            queue,
            group: rng.u64(..),
            count: rng.u32(1..=3),
        });
        let (module, options) = (quirk.module(), Bytes::new());
        let source = XlaSource { digest: [0; 32], module, options, devices, replicas: 1 };
        // A quirk is in the code, which the simulated workers only wait for and never read.
        let is_large = quirk == Quirk::None && self.fabric.rng.u8(..3) == 0;
        let binary = is_large.then_some(Bytes::from_static(&[0; LEAST_RELAYED_BYTES]));
        let program = Arc::new(Program { source, binary, signature, callbacks });
        let handle = self.load(Executable::Xla(program.clone(), results.into()));
        self.client.programs.extend((quirk == Quirk::None).then(|| (handle, program.clone())));
        (handle, program)
    }

    fn draw_quirk(&mut self, workers: &[WorkerId]) -> Quirk {
        let (rng, rates) = (&mut self.fabric.rng, &mut self.fabric.rates);
        if rng.f64() < rates.lethal {
            rates.lethal = 0.;
            Quirk::Lethal(rng.choice(workers).copied().filter(|_| rng.u8(..4) > 0))
        } else if rng.f64() < rates.noise && !self.client.has_run_noise {
            self.client.has_run_noise = true;
            Quirk::Noisy
        } else {
            Quirk::None
        }
    }
}
