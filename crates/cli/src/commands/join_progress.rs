//! Tells whoever has started a controller which workers it still waits for.

use std::time::Duration;

use byway_protocol::WorkerId;
use byway_server::{MembershipChange, Server};
use byway_transport::Address;
use tokio::time::timeout;

use crate::process::say;

const REMINDER: Duration = Duration::from_secs(60);

/// The most missing workers that a line names.
const MOST_NAMED: usize = 64;

/// Never returns.
pub async fn report(server: &Server, workers: u32) {
    let (mut events, address) = (server.events(), server.address());
    say(format_args!("byway: waiting at {address} for {workers} workers to join"));
    if !address.ip().is_loopback() {
        let mut shown = Address::from(address);
        if address.ip().is_unspecified() {
            shown.host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
        }
        say(format_args!(
            "byway: on each host, run `byway worker --join {shown} --credentials FILE`"
        ));
    }
    loop {
        let event = timeout(REMINDER, events.recv()).await;
        let (first, count) = server.first_missing(MOST_NAMED);
        let more = if count > first.len() { " and more" } else { "" };
        let missing =
            (count > 0).then(|| format!("{count} of {workers} missing: {}{more}", list(&first)));
        match (event, missing) {
            (Ok(Ok(MembershipChange::Joined(worker, host))), missing) => {
                let rest = missing.unwrap_or_else(|| "none is missing".into());
                say(format_args!("byway: worker {worker} has joined from {host}; {rest}"));
            }
            (
                Ok(Ok(
                    MembershipChange::Lost { worker, .. }
                    | MembershipChange::Released { worker, .. },
                )),
                Some(missing),
            ) => say(format_args!("byway: worker {worker} has left; {missing}")),
            (Ok(Ok(MembershipChange::SpareWaiting(process))), _) => {
                say(format_args!("byway: a spare has joined from {process}"))
            }
            (Ok(Ok(MembershipChange::SpareLost(process, cause))), _) => {
                say(format_args!("byway: the spare on {process} has left: {cause}"))
            }
            (Ok(Ok(MembershipChange::Renumbered(_))), _) => {
                say(format_args!("byway: the workers have been renumbered by host"))
            }
            (Err(_), Some(missing)) => say(format_args!("byway: still {missing}")),
            _ => {}
        }
    }
}

/// Such as `workers 0, 3-7`.
fn list(workers: &[WorkerId]) -> String {
    let runs = workers.chunk_by(|one, next| one.0 + 1 == next.0).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if workers.len() == 1 { "worker" } else { "workers" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_workers_are_shown_as_ranges() {
        assert_eq!(list(&[0, 3, 4, 5, 7].map(WorkerId)), "workers 0, 3-5, 7");
        assert_eq!(list(&[WorkerId(2)]), "worker 2");
    }
}
