//! Lists of ids, most of which follow the one before, in a form that hardly grows with their length.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What may follow from the item before it.
pub trait Counted: Clone + PartialEq {
    /// The item that would continue a run which ends with this one.
    fn successor(&self) -> Option<Self>;
}

/// Each run's first item, and how many follow. A byte bounds what a short message can expand to.
type Runs<T> = Vec<(T, u8)>;

/// For `#[serde(with = "runs")]`.
pub fn serialize<T: Counted + Serialize, S: Serializer>(
    items: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let runs = items.chunk_by(|a, b| a.successor().as_ref() == Some(b));
    let runs = runs.flat_map(|run| run.chunks(usize::from(u8::MAX) + 1));
    runs.map(|run| (&run[0], (run.len() - 1) as u8)).collect::<Runs<&T>>().serialize(serializer)
}

/// For `#[serde(with = "runs")]`. A list has only one encoding, and any other is refused.
pub fn deserialize<'de, T: Counted + Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let (mut items, mut continuation) = (Vec::new(), None);
    for (first, more) in Runs::<T>::deserialize(deserializer)? {
        if continuation.as_ref() == Some(&first) {
            return Err(serde::de::Error::custom("a run is split before it is full"));
        }
        let (before, count) = (items.len(), usize::from(more) + 1);
        items.extend(std::iter::successors(Some(first), T::successor).take(count));
        if items.len() - before < count {
            return Err(serde::de::Error::custom("a run goes past the last id"));
        }
        continuation = items.last().filter(|_| more < u8::MAX).and_then(T::successor);
    }
    Ok(items)
}
