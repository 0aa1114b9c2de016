//! Devices and ordered lists of them.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Invalid, require, runs};

/// Equal lists of this length or more share their memory, and so compare by address.
const LEAST_SHARED: usize = 32;

/// A device as clients know it: a slot that outlives the worker behind it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId(pub u32);

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl runs::Counted for DeviceId {
    fn successor(&self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }
}

/// One or more distinct devices in order. Cloning, hashing and comparing do not grow with its length.
#[derive(Clone)]
pub struct DeviceList {
    ids: Arc<[DeviceId]>,
    hash: u64,
}

impl DeviceList {
    /// Fails if `ids` is empty or names a device twice.
    pub fn new(ids: Vec<DeviceId>) -> Result<Self, Invalid> {
        require!(!ids.is_empty(), "the list of devices is empty");
        let mut sorted = ids.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Invalid(format!("device {} is listed twice", pair[0])));
        }
        Ok(Self::unchecked(ids.into()))
    }

    /// The list of just this device.
    pub fn single(id: DeviceId) -> Self {
        Self::unchecked(Arc::new([id]))
    }

    fn unchecked(ids: Arc<[DeviceId]>) -> Self {
        let mut hasher = DefaultHasher::new();
        ids.hash(&mut hasher);
        let hash = hasher.finish();
        Self { ids: if ids.len() < LEAST_SHARED { ids } else { share(ids, hash) }, hash }
    }
}

/// An equal list that is in use already, or else this one.
fn share(ids: Arc<[DeviceId]>, hash: u64) -> Arc<[DeviceId]> {
    /// The lists by hash, and the number at which those no longer in use are next swept out.
    type Known = (BTreeMap<u64, Weak<[DeviceId]>>, usize);
    static KNOWN: Mutex<Known> = Mutex::new((BTreeMap::new(), 0));
    let (lists, sweep_at) = &mut *KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = lists.get(&hash).and_then(Weak::upgrade).filter(|known| *known == ids) {
        return known;
    }
    if lists.len() >= *sweep_at {
        lists.retain(|_, list| list.strong_count() > 0);
        *sweep_at = 2 * lists.len() + 1;
    }
    lists.insert(hash, Arc::downgrade(&ids));
    ids
}

impl Serialize for DeviceList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        runs::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for DeviceList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(runs::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Deref for DeviceList {
    type Target = [DeviceId];

    fn deref(&self) -> &[DeviceId] {
        &self.ids
    }
}

impl PartialEq for DeviceList {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.ids, &other.ids) || (self.hash == other.hash && self.ids == other.ids)
    }
}

impl Eq for DeviceList {}

impl Hash for DeviceList {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Debug for DeviceList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|id| id.0)).finish()
    }
}
