//! Bounds the connections that have not been admitted.
//!
//! A newcomer always gets a place. When there is none, it takes the oldest of whichever origin
//! holds the most, so that a flood pushes out only itself.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Where a connection comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    /// This machine, where anyone can choose any loopback address.
    User(Option<u32>),
    Machine(IpAddr),
}

#[derive(Clone)]
pub struct PendingConnections(Arc<Mutex<Places>>);

struct Places {
    free: usize,
    last_number: u64,
    /// Dropping a sender sends its connection away.
    taken: HashMap<Origin, BTreeMap<u64, oneshot::Sender<()>>>,
}

/// Given back when it is dropped.
pub struct Place {
    pending: PendingConnections,
    origin: Origin,
    number: u64,
    kept: oneshot::Receiver<()>,
}

impl PendingConnections {
    pub fn new(places: usize) -> Self {
        Self(Arc::new(Mutex::new(Places { free: places, last_number: 0, taken: HashMap::new() })))
    }

    pub fn enter(&self, origin: Origin) -> Place {
        let mut places = self.0.lock();
        if places.free == 0 {
            let oldest = places.taken.iter().filter_map(|(&origin, numbers)| {
                Some((numbers.len(), origin, *numbers.first_key_value()?.0))
            });
            let (_, origin, number) = oldest
                .max_by_key(|&(count, _, number)| (count, std::cmp::Reverse(number)))
                .expect("a full pending has someone in it");
            places.leave(origin, number);
        }
        places.free -= 1;
        places.last_number += 1;
        let (number, (sender, kept)) = (places.last_number, oneshot::channel());
        places.taken.entry(origin).or_default().insert(number, sender);
        Place { pending: self.clone(), origin, number, kept }
    }
}

impl Places {
    fn leave(&mut self, origin: Origin, number: u64) {
        let Some(numbers) = self.taken.get_mut(&origin) else { return };
        self.free += usize::from(numbers.remove(&number).is_some());
        if numbers.is_empty() {
            self.taken.remove(&origin);
        }
    }
}

impl Place {
    /// Runs `step`, unless the place is lost first.
    pub async fn hold<T>(mut self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = &mut self.kept => None,
            done = step => Some(done),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.pending.0.lock().leave(self.origin, self.number);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_flood_pushes_out_only_itself() {
        let is_kept = |place: &mut Place| place.kept.try_recv() == Err(TryRecvError::Empty);
        let pending = PendingConnections::new(4);
        let mut slow = pending.enter(Origin::User(Some(1)));
        let mut flood: Vec<_> = (0..10).map(|_| pending.enter(Origin::User(Some(2)))).collect();
        let mut late = pending.enter(Origin::User(Some(3)));
        assert!(is_kept(&mut slow) && is_kept(&mut late));
        let kept: Vec<_> = (0..10).filter(|&index| is_kept(&mut flood[index])).collect();
        assert_eq!(kept, [8, 9]);
        drop((slow, flood, late));
        let places = pending.0.lock();
        assert_eq!((places.free, places.taken.len()), (4, 0));
    }
}
