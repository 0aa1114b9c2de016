//! Bounds the connections that have not been admitted.
//!
//! A newcomer always gets a place. When there is none, it takes the oldest of whichever source
//! holds the most, so that a flood pushes out only itself.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Where a connection comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// This machine, where anyone can choose any loopback address.
    User(Option<u32>),
    Machine(IpAddr),
}

#[derive(Clone)]
pub struct Lobby(Arc<Mutex<Places>>);

struct Places {
    free: usize,
    last_number: u64,
    /// Dropping a sender sends its connection away.
    taken: HashMap<Source, BTreeMap<u64, oneshot::Sender<()>>>,
}

/// Given back when it is dropped.
pub struct Place {
    lobby: Lobby,
    source: Source,
    number: u64,
    kept: oneshot::Receiver<()>,
}

impl Lobby {
    pub fn new(places: usize) -> Self {
        Self(Arc::new(Mutex::new(Places { free: places, last_number: 0, taken: HashMap::new() })))
    }

    pub fn enter(&self, source: Source) -> Place {
        let mut places = self.0.lock();
        if places.free == 0 {
            let oldest = places.taken.iter().filter_map(|(&source, numbers)| {
                Some((numbers.len(), source, *numbers.first_key_value()?.0))
            });
            let (_, source, number) = oldest
                .max_by_key(|&(count, _, number)| (count, std::cmp::Reverse(number)))
                .expect("a full lobby has someone in it");
            places.leave(source, number);
        }
        places.free -= 1;
        places.last_number += 1;
        let (number, (keeper, kept)) = (places.last_number, oneshot::channel());
        places.taken.entry(source).or_default().insert(number, keeper);
        Place { lobby: self.clone(), source, number, kept }
    }
}

impl Places {
    fn leave(&mut self, source: Source, number: u64) {
        let Some(numbers) = self.taken.get_mut(&source) else { return };
        self.free += usize::from(numbers.remove(&number).is_some());
        if numbers.is_empty() {
            self.taken.remove(&source);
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
        self.lobby.0.lock().leave(self.source, self.number);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_flood_pushes_out_only_itself() {
        let is_kept = |place: &mut Place| place.kept.try_recv() == Err(TryRecvError::Empty);
        let lobby = Lobby::new(4);
        let mut slow = lobby.enter(Source::User(Some(1)));
        let mut flood: Vec<_> = (0..10).map(|_| lobby.enter(Source::User(Some(2)))).collect();
        let mut late = lobby.enter(Source::User(Some(3)));
        assert!(is_kept(&mut slow) && is_kept(&mut late));
        let kept: Vec<_> = (0..10).filter(|&index| is_kept(&mut flood[index])).collect();
        assert_eq!(kept, [8, 9]);
        drop((slow, flood, late));
        let places = lobby.0.lock();
        assert_eq!((places.free, places.taken.len()), (4, 0));
    }
}
