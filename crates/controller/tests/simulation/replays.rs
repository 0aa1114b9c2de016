//! Ties the ops and buffers of replays to the model's records, and checks what may run again.

use byway_controller::{RecoveryMode, Rerun};
use byway_protocol::{BufferId, Command, OpId, SnapshotWork, Task, Work};

use crate::world::World;

impl World {
    /// Enters an op that is being sent in the model.
    pub fn note_attempt(&mut self, command: &Command) {
        let (op, first_output) = match command {
            Command::Launch(launch) => (launch.op, launch.first_output),
            Command::Task(task) => match &task.work {
                Work::Snapshot(work) => return self.note_snapshot_work(task, work),
                _ => (task.op, task.first_output),
            },
            _ => return,
        };
        let (first, model) = (self.server.controller.first_attempt(op), &mut self.server.model);
        let number = model.number(first).expect("an op that no client has asked for");
        let record = &mut model.records[number];
        // A task may come as one command for each worker.
        if record.attempts.last() == Some(&op) {
            return;
        }
        if let Command::Task(task) = command {
            // A callback may be waiting for it, so it waits for no check.
            let is_shown = matches!(task.work, Work::Download { .. }) && record.outcome.is_none();
            if is_shown && self.calls.has_run_in_pause(task.session) {
                self.sightings.excuse(task.session);
            }
            assert_eq!(task.attempt as usize, record.attempts.len(), "a wrong attempt number");
        }
        if !record.attempts.is_empty() {
            self.check_repeat(number);
        }
        self.server.model.add_attempt(number, op, first_output);
        if op != first {
            assert!(self.fabric.recovers, "a replay without recovery");
            self.note_replay();
        }
    }

    /// A session that holds nothing comes to need no log and no snapshot.
    pub fn check_released(&mut self) {
        for client in self.clients.iter().filter(|client| client.is_open) {
            let status = self.server.controller.recovery_status(client.session);
            let held = (status.logged_ops, status.logged_bytes, status.snapshot_bytes);
            assert!(held == (0, 0, 0), "a leak in a session that holds nothing: {status:?}");
            self.fabric.counters.count("recovery: idle session holds nothing");
        }
        assert!(self.host_io.is_empty(), "a leak in the server");
        assert!(self.workers().all(|worker| worker.shares.is_empty()), "a leak of shares");
        assert!(self.fabric.folder.files.is_empty(), "a leak of files");
    }

    fn check_repeat(&mut self, number: usize) {
        let record = &self.server.model.records[number];
        let is_exact = self.config.recovery.mode == RecoveryMode::Exact;
        let has_finished = record.outcome == Some(Ok(()));
        let (is_allowed, situation) = match record.traits.rerun {
            Some(Rerun::Never) => {
                (!is_exact && !has_finished, "effect: colocated call tried again")
            }
            Some(Rerun::UnlessFinished) => (!has_finished, "effect: save tried again"),
            Some(Rerun::WhileStored) => (true, "effect: checkpoint read again"),
            _ if record.traits.has_side_effects => (!is_exact, "effect: kernel run again"),
            _ if record.traits.callbacks.is_some() => (true, "effect: launch with callbacks again"),
            _ => (true, "recovery: op run again"),
        };
        // A snapshot ends the evidence, and an unfinished op may still need what came before it.
        let snapshots = || self.server.controller.recovery_status(record.session).snapshots;
        if record.traits.noisy_since.is_some_and(|since| snapshots() > since) {
            self.sightings.excuse(record.session);
        }
        assert!(is_allowed, "an effect twice: {record:?}");
        // A large download may be cut off after its op has ended.
        let is_download = record.outputs.is_empty()
            && record.traits.name.is_empty()
            && record.traits.rerun.is_none();
        // An op that waits for a successor is submitted again, with the inputs that are gone by then.
        let is_newer = record.op > Some(self.notices.last_op);
        assert!(
            self.outages.has_had_loss || is_download || is_newer,
            "a replay without a loss: {record:?}"
        );
        self.fabric.counters.count(situation);
    }

    fn note_snapshot_work(&mut self, task: &Task, work: &SnapshotWork) {
        assert!(self.fabric.recovers, "a snapshot without recovery");
        let model = &mut self.server.model;
        model.note_own_op(task.op, task.session);
        let situation = match work {
            SnapshotWork::Keep(_) => "loss: of a worker that is keeping",
            SnapshotWork::Mirror { .. } => "loss: of a worker that is mirroring",
            SnapshotWork::Restore(_) => "loss: of a worker that is restoring",
        };
        self.outages.own_work.insert(task.op, situation);
        match work {
            SnapshotWork::Keep(first) => {
                self.outages.is_stored = false;
                for (n, input) in task.inputs.iter().enumerate() {
                    let (buffer, _) = input.parts().next().expect("it has a shard");
                    model.kept.insert(first.nth(n), model.original(buffer));
                }
                self.note_snapshot_op(task.op);
            }
            SnapshotWork::Mirror { .. } => self.note_snapshot_op(task.op),
            SnapshotWork::Restore(shares) => {
                for (n, share) in shares.iter().enumerate() {
                    let original: Option<BufferId> = share.map(|share| model.kept[&share.id]);
                    model.originals.extend(original.map(|old| (task.first_output.nth(n), old)));
                }
                self.note_replay();
            }
        }
    }

    fn note_snapshot_op(&mut self, op: OpId) {
        self.outages.snapshot_ops.push(op);
        self.outages.is_loss_due |= self.fabric.rng.f64() < self.fabric.rates.aimed_loss / 4.;
    }

    fn note_replay(&mut self) {
        self.outages.is_replaying = true;
        self.outages.is_loss_due |= self.fabric.rng.f64() < self.fabric.rates.aimed_loss;
    }
}
