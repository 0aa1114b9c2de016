//! What the controller and the workers say to each other about the user's own code.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::SessionId;

/// The name of the feature that runs the user's Python.
pub const COLOCATED: &str = "colocated Python";

/// The name of the feature that runs [`HostRequest`]s.
pub const HOST: &str = "host";

/// The body of a task: one call of a function.
#[derive(Debug, Serialize, Deserialize)]
pub struct ColocatedCall {
    /// The function's number within its session.
    pub function: u64,
    /// The function, unless all the task's workers are known to have it.
    pub pickle: Option<Bytes>,
    /// How often its session had been interrupted. The next interrupt ends the call.
    pub interrupts: u64,
    /// The script's logging levels, in a form that only the client package and the worker's Python
    /// know. It is empty for a client without the package.
    pub logging: Bytes,
}

/// The body of a query.
#[derive(Debug, Serialize, Deserialize)]
pub enum ColocatedRequest {
    /// The session's function with this number will not be called again.
    Drop(SessionId, u64),
    /// The session has now been interrupted this often.
    Interrupt(SessionId, u64),
    /// Imports a module.
    Import(Import),
}

/// A module that every worker must have imported before it takes work.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Import {
    /// One that the worker finds by itself, by its name or its path.
    Local(String),
    /// One of a session's, in a form that only the client package and the worker's Python know.
    Shipped(SessionId, Bytes),
}

/// What a worker does on its machine for a client that may be on another.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostRequest {
    /// Replies with the variables that it was started with and that concern XLA, as JSON.
    Environment,
    /// Makes a temporary folder, and replies with its path.
    MakeFolder,
    /// Removes such a folder, and replies with the name and the contents of each of its files.
    CollectFolder(String),
}
