//! The flags about the user's own code on the workers.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

#[derive(Debug, Args)]
pub struct UserCode {
    /// Import a module or a .py file on every worker, such as one that registers FFI kernels; may
    /// be repeated
    #[arg(long, value_name = "MODULE", value_parser = NonEmptyStringValueParser::new())]
    pub worker_import: Vec<String>,
}

impl UserCode {
    /// Has the client package in a command do the imports, so that it can send the modules along.
    /// The command is that cluster's client even if this process descends from another's.
    pub fn hand_to(&self, command: &mut std::process::Command) {
        command.env("BYWAY_WORKER_IMPORT", self.worker_import.join("\n"));
        command.env_remove("BYWAY_CLIENT_PID");
    }
}
