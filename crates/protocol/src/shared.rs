//! Lists in which many items are one and the same, sent as a table and each item's place in it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// For `#[serde(with = "shared")]`.
pub fn serialize<T: Serialize, S: Serializer>(
    items: &[Arc<T>],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let (mut table, mut known) = (Vec::new(), FxHashMap::default());
    let places = items.iter().map(|item| {
        *known.entry(Arc::as_ptr(item)).or_insert_with(|| {
            table.push(item);
            table.len() - 1
        })
    });
    let places: Vec<usize> = places.collect();
    (table, places).serialize(serializer)
}

/// For `#[serde(with = "shared")]`.
pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Arc<T>>, D::Error> {
    let (table, places): (Vec<Arc<T>>, Vec<usize>) = Deserialize::deserialize(deserializer)?;
    let item =
        |place: usize| table.get(place).cloned().ok_or_else(|| Error::custom("no such item"));
    places.into_iter().map(item).collect()
}
