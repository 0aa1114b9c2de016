//! Drops the entries and kept buffers that no replay could need any more.
//!
//! A replay must be able to make what the session holds, the ops that a client still waits for,
//! and the values that the script has seen since the last snapshot. So a slow save keeps the older
//! snapshot that its inputs came from, and delays no newer one.

use std::collections::BTreeSet;

use byway_array::DeviceId;
use byway_protocol::{BufferId, OpId, SessionId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::keep::State;
use super::log::Entry;
use crate::ops::Kind;
use crate::{Action, Controller};

impl Controller {
    /// As [`Shards::parts`](byway_protocol::Shards::parts), of all arrays and parked waits. The
    /// shards that have failed for good are left out.
    pub(super) fn held_parts(
        &self,
        session: SessionId,
    ) -> impl Iterator<Item = (BufferId, Option<DeviceId>)> {
        let arrays = self.sessions[&session].arrays.values().flatten().flatten();
        let parked = self.recoveries[&session].parked.iter().flat_map(|(_, shards)| shards);
        let all = arrays.map(|array| &array.shards).chain(parked).flat_map(|shards| shards.parts());
        all.flat_map(|part| self.buffers.remains(part, self.topology()))
    }

    pub(super) fn trim(&mut self, session: SessionId) {
        let own = &self.recoveries[&session];
        let kept = own.kept.iter().filter_map(|(&id, kept)| Some((kept.buffer?, (id, kept))));
        let kept = FxHashMap::from_iter(kept);
        let (mut to_make, mut in_use) = (BTreeSet::new(), FxHashSet::default());
        let mut need = |to_make: &mut BTreeSet<_>, (buffer, shard)| {
            let kept = kept.get(&buffer).filter(|(_, kept)| kept.covers(shard));
            in_use.extend(kept.map(|(id, _)| *id));
            if kept.is_none_or(|(_, kept)| kept.state != State::Mirrored || !kept.is_committed) {
                to_make.insert(buffer);
            }
        };
        self.held_parts(session).for_each(|part| need(&mut to_make, part));
        let mut is_needed = Vec::with_capacity(own.logged_ops());
        for entry in own.log.entries.iter().rev() {
            let stays = entry.is_open()
                || self.recovery.counts.awaits(entry.id)
                || (entry.id > own.snapshots.cut && entry.is_check() && !entry.is_final())
                || to_make.range(entry.output_ids()).next().is_some();
            if stays && !entry.is_final() {
                entry.inputs.parts().for_each(|part| need(&mut to_make, part));
            }
            is_needed.push(stays);
        }
        let unused = own.kept.iter().filter(|(id, kept)| kept.jobs == 0 && !in_use.contains(id));
        let unused = unused.map(|(&id, _)| id).collect();
        self.forget(session, unused);
        self.sessions.get_mut(&session).expect("it is open").has_released = false;
        let snapshots = &mut self.own(session).snapshots;
        (snapshots.has_garbage, snapshots.untrimmed_bytes) = (false, 0);
        self.drop_where(session, |_| !is_needed.pop().expect("there is one for each"));
    }

    /// Trims the log before an upload of this size, unless that is unlikely to free much.
    pub(super) fn trim_for_room(&mut self, session: SessionId, bytes: u64) {
        let (least, own) = (self.config.recovery.memory / 16, self.own(session));
        own.snapshots.untrimmed_bytes += bytes;
        if own.snapshots.untrimmed_bytes >= least && own.gate.is_idle() {
            self.trim(session);
        }
    }

    pub(super) fn drop_finished(&mut self, session: SessionId) {
        self.drop_where(session, |entry| !entry.is_open());
    }

    /// Has the server drop the bytes of an upload whose array is kept and mirrored.
    pub(super) fn drop_upload(&mut self, session: SessionId, id: OpId) {
        let log = &mut self.own(session).log;
        let entry = log.find_mut(id).filter(|entry| matches!(entry.kind, Kind::Upload { .. }));
        let entry = entry.filter(|entry| entry.has_finished && !entry.is_open());
        let Some(rare) = entry.map(Entry::rare).filter(|rare| !rare.is_incomplete) else { return };
        let bytes = std::mem::take(&mut rare.held_bytes);
        rare.is_incomplete = true;
        log.held_bytes -= bytes;
        self.recovery.held_bytes -= bytes;
        self.actions.push_back(Action::Forget(session, vec![id], Vec::new()));
    }

    /// Lets go of what these entries held, and gives how many bytes that frees on the server.
    pub(super) fn release_entries(&mut self, session: SessionId, entries: Vec<Entry>) -> u64 {
        let (mut uploads, mut bytes) = (Vec::new(), 0);
        for entry in entries {
            bytes += entry.peek().map_or(0, |rare| rare.held_bytes);
            match entry.kind {
                Kind::Launch { program, .. } => self.release_program(program),
                Kind::Upload { .. } if entry.runs > 0 => uploads.push(entry.id),
                _ => {}
            }
        }
        self.recovery.held_bytes -= bytes;
        self.actions.extend((!uploads.is_empty()).then_some(Action::Forget(
            session,
            uploads,
            Vec::new(),
        )));
        bytes
    }

    fn drop_where(&mut self, session: SessionId, mut is_unwanted: impl FnMut(&Entry) -> bool) {
        let entries = &mut self.own(session).log.entries;
        let dropped = entries.extract_if(.., |entry| is_unwanted(entry)).collect();
        let bytes = self.release_entries(session, dropped);
        self.own(session).log.held_bytes -= bytes;
        self.parked.may_move = true;
    }
}
