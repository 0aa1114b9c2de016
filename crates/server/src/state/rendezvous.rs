//! XLA's key-value store, through which engines find each other. Each epoch starts with an empty one.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use byway_protocol::{Code, Epoch, Error};

use super::links::Asker;

#[derive(Default)]
pub struct Rendezvous {
    epochs: BTreeMap<Epoch, HashMap<String, Entry>>,
}

enum Entry {
    Set(Bytes),
    Awaited(Vec<Asker>),
}

impl Rendezvous {
    pub fn put(&mut self, epoch: Epoch, key: String, value: Bytes) {
        let keys = self.epochs.entry(epoch).or_default();
        if epoch == Epoch::FOUNDING && matches!(keys.get(&key), Some(Entry::Set(_))) {
            return;
        }
        if let Some(Entry::Awaited(askers)) = keys.insert(key, Entry::Set(value.clone())) {
            askers.into_iter().for_each(|asker| asker.answer(Ok(value.clone())));
        }
    }

    pub fn get(&mut self, epoch: Epoch, key: String, asker: Asker) {
        let keys = self.epochs.entry(epoch).or_default();
        match keys.entry(key).or_insert(Entry::Awaited(Vec::new())) {
            Entry::Set(value) => asker.answer(Ok(value.clone())),
            Entry::Awaited(askers) => askers.push(asker),
        }
    }

    /// Drops the epochs before `oldest`, and fails whoever still waits in one.
    pub fn expire(&mut self, oldest: Epoch) {
        let kept = self.epochs.split_off(&oldest);
        let ended = Error::new(Code::Aborted, "the epoch has ended");
        for entry in
            std::mem::replace(&mut self.epochs, kept).into_values().flat_map(HashMap::into_values)
        {
            if let Entry::Awaited(askers) = entry {
                askers.into_iter().for_each(|asker| asker.answer(Err(ended.clone())));
            }
        }
    }
}
