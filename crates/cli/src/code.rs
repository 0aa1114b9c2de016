//! The flags about the user's own code on the workers, and about what it prints.

use std::path::PathBuf;

use byway_link::Address;
use byway_server::{LogFolder, Server};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

#[derive(Debug, Args)]
pub struct Code {
    /// Import a module or a .py file on every worker, such as one that registers FFI kernels; may
    /// be repeated
    #[arg(long, value_name = "MODULE", value_parser = NonEmptyStringValueParser::new())]
    pub worker_import: Vec<String>,
}

impl Code {
    /// Has the client package in a command do the imports, so that it can send the modules along.
    /// The command is that cluster's client even if this process descends from another's.
    pub fn hand_to(&self, command: &mut std::process::Command) {
        command.env("BYWAY_WORKER_IMPORT", self.worker_import.join("\n"));
        command.env_remove("BYWAY_CLIENT_PID");
    }

    /// Tells a controller that has just started what its workers import, and where their logs go.
    pub fn apply(&self, server: &Server) {
        server.import(self.worker_import.clone());
        let Some(base) = log_dir() else { return };
        match LogFolder::create(&base, &Address::from(server.address())) {
            Ok(folder) => server.keep_logs(folder),
            Err(error) => tracing::warn!(
                "cannot keep the workers' logs in {}: {error}; set BYWAY_LOG_DIR",
                base.display()
            ),
        }
    }
}

/// `BYWAY_LOG_DIR`, where an empty value turns the files off, or else the user's state folder.
pub fn log_dir() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if std::env::var_os("BYWAY_LOG_DIR").is_some() {
        return variable("BYWAY_LOG_DIR");
    }
    let base =
        variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    Some(base.join("byway/logs"))
}
