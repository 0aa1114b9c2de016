//! The cluster's state as JSON. Fields may be added, but never removed or renamed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use byway_controller::Activity;
use byway_link::{Query, Stats, VERSION, WorkerId, decode};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::hub::{Hub, State};
use crate::tally::Recent;

/// How long to wait for a worker's present figures before showing those of its last heartbeat.
const PATIENCE: Duration = Duration::from_millis(250);

pub async fn gather(hub: &Hub) -> Value {
    let up: Vec<WorkerId> = hub.lock().roster.up().collect();
    let ask = |&worker: &WorkerId| tokio::time::timeout(PATIENCE, hub.query(worker, Query::Stats));
    let replies = join_all(up.iter().map(ask)).await;
    let mut state = hub.lock();
    for (worker, reply) in up.into_iter().zip(replies) {
        let stats = reply.ok().and_then(|reply| decode::<Stats>(&reply.ok()?).ok());
        if let (Some(occupant), Some(stats)) =
            (&mut state.roster.seats[worker.index()].occupant, stats)
        {
            occupant.stats = stats;
        }
    }
    let activity = state.controller.activity();
    let workers =
        (0..hub.options.workers).map(|id| worker(&state, WorkerId(id), activity.get(id as usize)));
    let mut sessions: Vec<_> = state.sessions.iter().collect();
    sessions.sort_by_key(|(id, _)| **id);
    let clients = sessions.into_iter().map(|(&id, session)| {
        let (arrays, ops) = state.controller.session_size(id);
        json!({
            "id": id.0,
            "address": session.peer.map(|peer| peer.to_string()),
            "pid": session.script.pid,
            "seconds": session.opened.elapsed().as_secs_f64(),
            "arrays": arrays,
            "executables": session.executables.len(),
            "queued": ops,
        })
    });
    let seconds =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let failures = state
        .roster
        .losses
        .iter()
        .map(|(time, error)| json!({"time": seconds(*time), "message": &*error.message}));
    let errors = state.tally.errors.iter().map(|Recent { error, time, count }| {
        json!({"time": seconds(*time), "message": &*error.message, "count": count})
    });
    json!({
        "controller": {
            "pid": std::process::id(),
            "version": VERSION,
            "epoch": state.controller.epoch().0,
            "preempted": u8::from(state.tally.is_preempted),
            "relayed_bytes": state.relayed_bytes,
            "programs": hub.cache.counts(),
            "seconds": state.tally.began.elapsed().as_secs_f64(),
            "trace": hub.trace.describe(),
        },
        "workers": workers.collect::<Vec<_>>(),
        "clients": clients.collect::<Vec<_>>(),
        "failures": failures.collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
    })
}

fn worker(state: &State, id: WorkerId, activity: Option<&Activity>) -> Value {
    let seat = &state.roster.seats[id.index()];
    let topology = state.controller.topology();
    let stats = seat.occupant.as_ref().map(|occupant| occupant.stats.clone()).unwrap_or_default();
    let counts = state.tally.workers[id.index()];
    let no_io = json!({"requested_bytes": 0, "raw_bytes": 0, "seconds": 0.0});
    let mut status = json!({
        "id": id.0,
        "pid": seat.registration.as_ref().map(|registration| registration.pid),
        "host": seat.registration.as_ref().map(|registration| &registration.host),
        "address": state.roster.address(id).map(|address| address.to_string()),
        "leader": state.teams.leader(id).map(|leader| leader.0),
        "slice": state.roster.slice(id),
        "state": match (&seat.occupant, &seat.loss) {
            (Some(occupant), _) if occupant.is_up => "up",
            (Some(_), _) => "starting",
            (None, Some(_)) => "lost",
            (None, None) => "missing",
        },
        "incarnation": seat.incarnation,
        "device_ids": activity.map_or(0..0, |_| topology.devices(id)).collect::<Vec<_>>(),
        "bytes_in_use": stats.device_bytes.iter().sum::<u64>(),
        "device_bytes_in_use": stats.device_bytes,
        "bytes_limit": stats.bytes_limit,
        "queued": activity.map_or(0, |activity| activity.ops),
        "running": activity.and_then(|activity| Some(&*activity.oldest.as_ref()?.1)),
        "stalled": seat.stall,
        "finished_ops": counts.done,
        "failed_ops": counts.failed,
        "busy_seconds": counts.busy_micros as f64 / 1e6,
        "abandoned_collectives": stats.abandoned,
        "io": {"read": no_io, "write": no_io},
    });
    for (name, count) in &stats.counters {
        let is_whole = count.fract() == 0.0 && *count >= 0.0;
        let value = if is_whole { json!(*count as u64) } else { json!(count) };
        let place = name.split('.').try_fold(&mut status, |parent, key| {
            (parent.is_object() || parent.is_null()).then(|| &mut parent[key])
        });
        if let Some(place) = place {
            *place = value;
        }
    }
    status
}
