//! The shares of a kept buffer, and the workers that they come from.
//!
//! A snapshot has a share for each buffer on each worker, which can be millions. Workers that
//! give the same reply, as data-parallel replicas do, form a group that is recorded once.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use byway_protocol::{Digest, KeepReply, WorkerId, decode, digest};
use rustc_hash::FxHashMap;

/// Workers whose shares of all buffers of a job are equal, in rising order. Each has kept its own
/// copy, which is gone if its generation is no longer the one named here.
pub type Owners = Arc<[(WorkerId, u64)]>;

/// One group's share of a kept buffer. Another group may have an equal one.
pub struct OwnedShare {
    pub digest: Digest,
    pub bytes: u64,
    pub owners: Owners,
}

/// The different replies to one op that keeps buffers, by their hashes.
#[derive(Default)]
pub struct Replies(FxHashMap<Digest, Group>);

struct Group {
    shares: Vec<Option<(Digest, u64)>>,
    owners: Vec<(WorkerId, u64)>,
}

impl Replies {
    /// Takes an encoded [`KeepReply`], and gives its cost unless it is malformed.
    pub fn add(&mut self, worker: WorkerId, generation: u64, reply: &[u8]) -> Option<Duration> {
        let (cost, shares) = KeepReply::split(reply).ok()?;
        let group = match self.0.entry(digest(shares)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let shares = decode(shares).ok()?;
                new.insert(Group { shares, owners: Vec::new() })
            }
        };
        group.owners.push((worker, generation));
        Some(cost)
    }

    /// The shares of each of the op's buffers.
    pub fn into_shares(self, buffers: usize) -> Vec<Vec<OwnedShare>> {
        let mut groups = Vec::from_iter(self.0.into_values());
        groups.iter_mut().for_each(|group| group.owners.sort_unstable());
        groups.sort_unstable_by_key(|group| group.owners[0]);
        let mut all = Vec::from_iter((0..buffers).map(|_| Vec::with_capacity(groups.len())));
        for group in groups {
            let owners = Owners::from(group.owners);
            for (of_buffer, share) in all.iter_mut().zip(group.shares) {
                let owned = |(digest, bytes)| OwnedShare { digest, bytes, owners: owners.clone() };
                of_buffer.extend(share.map(owned));
            }
        }
        all
    }
}
