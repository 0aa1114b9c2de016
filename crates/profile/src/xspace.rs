//! One process's `.xplane.pb`.
//!
//! XLA counts times from the start of its own session, and XProf draws each file from 0, so every
//! file is moved to the trace's origin before it is written.

use bytes::Bytes;
use byway_protocol::{Error, Result};
use byway_spans::Span;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::proto::{Plane, Space, Stat, Value, add_name, find_name};
use crate::{Clock, operations, timeline};

/// XProf drops planes whose names it does not know, so our lines join this one.
const HOST: &str = "/host:CPU";
const ENVIRONMENT: &str = "Task Environment";

/// One of the cluster's processes in a trace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    /// What XProf calls it.
    pub name: String,
    /// Its clock.
    pub clock: Clock,
}

impl Process {
    /// The name of its file.
    pub fn file_name(&self) -> String {
        format!("{}.xplane.pb", self.name)
    }
}

/// A trace that XLA has taken in a process with this clock, moved to the origin.
pub fn align(xla: Bytes, clock: Clock) -> Result<Bytes> {
    Ok(aligned(xla, clock)?.encode_to_vec().into())
}

/// The file of a process: XLA's trace, which may be empty, with our spans and warnings.
pub fn compose(
    process: &Process,
    xla: Bytes,
    spans: Vec<Span>,
    warnings: &[String],
) -> Result<Bytes> {
    let mut space = aligned(xla, process.clock)?;
    let host = plane(&mut space, HOST);
    operations::label(host);
    timeline::draw(host, spans, process.clock);
    space.hostnames = vec![process.name.clone().into()];
    space.warnings.extend(warnings.iter().cloned().map(Bytes::from));
    Ok(space.encode_to_vec().into())
}

fn aligned(xla: Bytes, clock: Clock) -> Result<Space> {
    let mut space = Space::decode(xla)
        .map_err(|error| Error::invalid(format!("XLA's trace is malformed: {error}")))?;
    let environment = plane(&mut space, ENVIRONMENT);
    let start = number(environment, "profile_start_time");
    if let Some(stop) = number(environment, "profile_stop_time") {
        let stop = stop.saturating_sub(clock.offset_ns);
        set(environment, "profile_stop_time", Value::Unsigned(stop as u64));
    }
    set(environment, "profile_start_time", Value::Unsigned(clock.origin_ns as u64));
    set(environment, "byway_clock_offset_ns", Value::Signed(clock.offset_ns));
    set(environment, "byway_clock_error_ns", Value::Signed(clock.error_ns));
    let shift = start.map_or(0, |start| clock.since_origin(start));
    for line in space.planes.iter_mut().flat_map(|plane| &mut plane.lines) {
        line.timestamp_ns = line.timestamp_ns.saturating_add(shift);
    }
    Ok(space)
}

/// The plane of this name, which is added if there is none.
fn plane<'a>(space: &'a mut Space, name: &str) -> &'a mut Plane {
    let index = space.planes.iter().position(|plane| plane.name == name).unwrap_or_else(|| {
        space.planes.push(Plane { name: name.into(), ..Plane::default() });
        space.planes.len() - 1
    });
    &mut space.planes[index]
}

fn number(plane: &Plane, name: &str) -> Option<i64> {
    let id = find_name(&plane.stat_metadata, name)?;
    match plane.stats.iter().find(|stat| stat.metadata_id == id)?.value {
        Some(Value::Unsigned(value)) => value.try_into().ok(),
        Some(Value::Signed(value)) => Some(value),
        _ => None,
    }
}

fn set(plane: &mut Plane, name: &str, value: Value) {
    let table = &mut plane.stat_metadata;
    let metadata_id = find_name(table, name).unwrap_or_else(|| add_name(table, name));
    plane.stats.retain(|stat| stat.metadata_id != metadata_id);
    plane.stats.push(Stat { metadata_id, value: Some(value) });
}

#[cfg(test)]
mod tests {
    use byway_spans::Track;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::proto::{Event, Line};

    const CLOCK: Clock = Clock { origin_ns: 1000, offset_ns: 5000, error_ns: 1 };

    /// A session that began at 6200 on its own clock, with a line that begins 30 later.
    fn session() -> Vec<u8> {
        let mut space = Space::default();
        set(plane(&mut space, ENVIRONMENT), "profile_start_time", Value::Unsigned(6200));
        plane(&mut space, HOST).lines.push(Line { id: 1, timestamp_ns: 30, ..Line::default() });
        space.encode_to_vec()
    }

    fn file(xla: Vec<u8>) -> Result<Bytes> {
        let (name, stats) = ("f".into(), vec![("bytes", 8)]);
        let span = Span { track: Track::Task, name, start_ns: 6230, end_ns: 6240, stats };
        compose(&Process { name: "p".into(), clock: CLOCK }, xla.into(), vec![span], &[])
    }

    #[test]
    fn xla_and_our_spans_agree_on_a_moment() {
        let mut space = Space::decode(file(session()).unwrap()).unwrap();
        assert_eq!(number(plane(&mut space, ENVIRONMENT), "profile_start_time"), Some(1000));
        let [theirs, ours] = &plane(&mut space, HOST).lines[..] else { panic!("not two lines") };
        let event = Event::decode(ours.events[0].clone()).unwrap();
        assert_eq!(theirs.timestamp_ns, 230);
        assert_eq!((ours.timestamp_ns, event.offset_ps), (0, Some(230_000)));
        assert_ne!(theirs.id, ours.id);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_trace_is_refused_or_gives_a_readable_file(
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut xla = session();
            damage.into_iter().for_each(|(index, byte)| *index.get_mut(&mut xla) = byte);
            if let Ok(file) = file(xla) {
                prop_assert!(Space::decode(file).is_ok());
            }
        }
    }
}
