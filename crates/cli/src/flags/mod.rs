//! The flags that several commands take, and how their values are read.

pub mod cluster;
pub mod credentials;
pub mod memory;
pub mod share;
pub mod user_code;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse::<f64>().ok();
    let seconds = number.filter(|seconds| (0.01..1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, at least 0.01".into())
}

/// A shell leaves the tilde of `--flag=~/path` alone.
pub fn in_home(path: &Path) -> PathBuf {
    let parts = path.strip_prefix("~").ok().zip(std::env::home_dir());
    parts.map_or(path.into(), |(rest, home)| home.join(rest))
}

/// The folder that `variable` names, where an empty value means none. By default it is `name` in
/// the folder that the variable `base` names, or else in `fallback` below the user's home.
fn user_folder(variable: &str, base: &str, fallback: &str, name: &str) -> Option<PathBuf> {
    let read = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if std::env::var_os(variable).is_some() {
        return read(variable);
    }
    Some(read(base).or_else(|| Some(std::env::home_dir()?.join(fallback)))?.join(name))
}

/// Where compiled programs are kept.
pub fn cache_dir() -> Option<PathBuf> {
    user_folder("BYWAY_CACHE_DIR", "XDG_CACHE_HOME", ".cache", "byway/programs")
}

/// Where the workers' logs are kept.
pub fn log_dir() -> Option<PathBuf> {
    user_folder("BYWAY_LOG_DIR", "XDG_STATE_HOME", ".local/state", "byway/logs")
}
