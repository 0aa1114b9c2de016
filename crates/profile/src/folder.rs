//! The run folder that XProf reads: `LOCATION/plugins/profile/RUN/`.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use byway_protocol::{Code, Error, Result};
use byway_transport::blocking;

/// A run folder that could be written to when it was opened.
pub struct Folder {
    place: Place,
    run: String,
}

#[derive(Clone)]
enum Place {
    Local(PathBuf),
    /// Such as `gs://bucket/prefix`.
    Bucket(String),
}

impl Folder {
    /// Makes the folder of a run. Without a name it gets the local time, as in JAX, and a number
    /// after that if the name is taken.
    pub async fn open(location: &Path, run: Option<String>) -> Result<Self> {
        let text = location.to_str().unwrap_or_default();
        if text.contains("://") && !text.starts_with("file://") {
            return Self::open_in_bucket(text, run).await;
        }
        let root = text.strip_prefix("file://").map_or(location, Path::new);
        let runs = root.join("plugins/profile");
        let refuse = refusal(location.display().to_string());
        blocking(move || Self::make(&runs, run).map_err(refuse)).await
    }

    /// The name of the run.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// Writes these files.
    pub async fn write(&self, files: Vec<(String, Bytes)>) -> Result<()> {
        let path = match self.place.clone() {
            Place::Local(path) => path,
            Place::Bucket(url) => {
                let written = blocking(move || byway_checkpoint::write_files(&url, &files)).await;
                return written.map_err(refusal(self.to_string()));
            }
        };
        let refuse = refusal(self.to_string());
        // XProf may be watching, and caches what it makes of half a file.
        let write = move |(name, bytes): (String, Bytes)| {
            let partial = path.join(format!(".{name}.partial"));
            let written = std::fs::write(&partial, bytes);
            let placed = written.and_then(|()| std::fs::rename(&partial, path.join(name)));
            placed.inspect_err(|_| drop(std::fs::remove_file(partial)))
        };
        blocking(move || files.into_iter().try_for_each(write).map_err(refuse)).await
    }

    /// A bucket has no folders to claim, so milliseconds keep the names of its runs apart.
    async fn open_in_bucket(location: &str, named: Option<String>) -> Result<Self> {
        let run = match named {
            Some(run) => run.trim_matches('/').into(),
            None => timestamp("_%3f"),
        };
        let url = format!("{}/plugins/profile/{run}", location.trim_end_matches('/'));
        let place = Place::Bucket(url.clone());
        let checked = blocking(move || byway_checkpoint::check_writable(&url)).await;
        checked.map(|()| Self { place, run }).map_err(refusal(location.into()))
    }

    fn make(runs: &Path, named: Option<String>) -> std::io::Result<Self> {
        std::fs::create_dir_all(runs)?;
        let run = match named {
            Some(run) => run.trim_start_matches('/').into(),
            None => Self::claim(runs)?,
        };
        let path = runs.join(&run);
        std::fs::create_dir_all(&path)?;
        tempfile::tempfile_in(&path)?;
        Ok(Self { place: Place::Local(path), run })
    }

    fn claim(runs: &Path) -> std::io::Result<String> {
        let time = timestamp("");
        let mut names =
            std::iter::once(time.clone()).chain((2u64..).map(|n| format!("{time}_{n}")));
        let claim = |name: String| match std::fs::create_dir(runs.join(&name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
            outcome => Some(outcome.map(|()| name)),
        };
        names.find_map(claim).expect("the names never end")
    }
}

/// XProf would list a run that got no files.
impl Drop for Folder {
    fn drop(&mut self) {
        if let Place::Local(path) = &self.place {
            let _ = std::fs::remove_dir(path);
        }
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Local(path) => path.display().fmt(f),
            Place::Bucket(url) => url.fmt(f),
        }
    }
}

fn timestamp(suffix: &str) -> String {
    chrono::Local::now().format(&format!("%Y_%m_%d_%H_%M_%S{suffix}")).to_string()
}

fn refusal<E: fmt::Display>(place: String) -> impl Fn(E) -> Error {
    move |cause| {
        Error::new(Code::FailedPrecondition, format!("cannot write a profile to {place}: {cause}"))
    }
}
