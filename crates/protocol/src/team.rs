//! Fan-out: the commands that reach a team's members by way of its leader.

use std::net::SocketAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::OpId;

/// Some of a team's workers, as one bit for each. The lowest is the leader's.
pub type Members = u64;

/// A command for several workers of a team.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shared {
    /// One more than that of the team's previous one.
    pub number: u64,
    /// Whom the leader passes it on to. For each, it comes right after the team's previous one.
    pub relay_to: Members,
    /// Its op, if it is a launch.
    pub launch: Option<OpId>,
    /// The controller waits for no report of a launch before this op.
    pub oldest: OpId,
    /// The encoded [`Command`](crate::Command).
    pub body: Bytes,
}

/// Makes a worker the leader of a team.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lead {
    /// Tells its reports from those about the team as it was before.
    pub term: u64,
    /// Where the other members listen, in order.
    pub members: Vec<SocketAddr>,
}
