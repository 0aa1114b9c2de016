//! The shares of kept buffers that this worker holds in host memory: its own, and others' mirrors.
//!
//! A task opens a place for a share when its command arrives, and fills it later. So a share that
//! the controller has forgotten meanwhile is never left behind.

use std::any::Any;
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use byway_protocol::{Code, Digest, Error, KeptId, Report, Result, SessionId, Share};
use byway_transport::Outbox;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub struct Shares {
    places: Mutex<FxHashMap<KeptId, Place>>,
    /// The size of all shares.
    bytes: AtomicU64,
    /// The most that they may take, if the arrays are not in the host's memory.
    pub host_limit: u64,
    controller: Outbox,
}

struct Place {
    session: SessionId,
    shares: Vec<(Digest, Contents)>,
}

/// One share.
#[derive(Clone)]
pub struct Contents {
    /// Its different shards, each with its hash.
    pub pieces: Vec<(Digest, Bytes)>,
    /// For each shard in the buffer's order, its place among those.
    pub order: Vec<usize>,
    /// A buffer that has the same memory, and counts it against the budget for as long as it lives.
    pub twin: Option<Weak<dyn Any + Send + Sync>>,
}

impl Contents {
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|(_, piece)| piece.len() as u64).sum()
    }

    pub fn shards(&self) -> Vec<Bytes> {
        self.order.iter().map(|&piece| self.pieces[piece].1.clone()).collect()
    }
}

impl Shares {
    pub fn new(host_limit: u64, controller: Outbox) -> Self {
        Self { places: Mutex::default(), bytes: 0.into(), host_limit, controller }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn open(&self, session: SessionId, id: KeptId) {
        self.places.lock().entry(id).or_insert(Place { session, shares: Vec::new() });
    }

    pub fn put(&self, share: Share, contents: Contents) {
        if let Some(place) = self.places.lock().get_mut(&share.id)
            && place.shares.iter().all(|(digest, _)| *digest != share.digest)
        {
            self.bytes.fetch_add(contents.bytes(), Relaxed);
            // A place seldom has more than two, and there may be a million places.
            place.shares.reserve_exact(1);
            place.shares.push((share.digest, contents));
        }
    }

    /// Gives a share, after `edit` has seen it.
    pub fn find(&self, share: Share, edit: impl FnOnce(&mut Contents)) -> Result<Contents> {
        let mut places = self.places.lock();
        let mut shares = places.get_mut(&share.id).into_iter().flat_map(|place| &mut place.shares);
        let dropped =
            || Error::new(Code::FailedPrecondition, "a part of the snapshot has been dropped");
        let (_, contents) =
            shares.find(|(digest, _)| *digest == share.digest).ok_or_else(dropped)?;
        edit(contents);
        Ok(contents.clone())
    }

    pub fn forget(&self, ids: &[KeptId]) {
        let dropped = Vec::from_iter(ids.iter().filter_map(|id| self.places.lock().remove(id)));
        self.subtract(dropped);
    }

    pub fn end_session(&self, session: SessionId) {
        let mut places = self.places.lock();
        let dropped = places
            .extract_if(|_, place| place.session == session)
            .map(|(_, place)| place)
            .collect();
        drop(places);
        self.subtract(dropped);
    }

    /// Drops all shares. The controller then cancels the tasks that are making more.
    pub fn evict(&self) {
        let dropped = Vec::from_iter(self.places.lock().drain().map(|(_, place)| place));
        if !dropped.is_empty() {
            // Failures are urgent, and one that follows from this must not pass it.
            self.controller.send_urgent(&Report::Evicted);
            self.subtract(dropped);
        }
    }

    /// Whether the memory that they alone take is no more than this.
    pub fn fit_in(&self, room: u64) -> bool {
        self.bytes() <= room || {
            let places = self.places.lock();
            let all = places.values().flat_map(|place| &place.shares).map(|(_, contents)| contents);
            let alone =
                all.filter(|share| share.twin.as_ref().is_none_or(|twin| twin.strong_count() == 0));
            alone.map(Contents::bytes).sum::<u64>() <= room
        }
    }

    fn subtract(&self, dropped: Vec<Place>) {
        let shares = dropped.iter().flat_map(|place| &place.shares);
        self.bytes.fetch_sub(shares.map(|(_, contents)| contents.bytes()).sum(), Relaxed);
    }
}
