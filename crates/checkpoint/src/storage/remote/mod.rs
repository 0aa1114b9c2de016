//! A prefix in S3 or Google Cloud Storage.
//!
//! One connection to a store is far slower than a worker's link, so large reads and writes are cut
//! into requests that run side by side. [`Limits`] bounds them, and so their memory.

mod aws;
mod copy;
mod download;
mod google;
mod http;
mod store;
mod upload;

use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use byway_protocol::{Error, Result};
use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

pub use self::aws::S3Access;
use self::store::Store;
use self::upload::Upload;
use super::{Backend, Blob, Sink, Tuning, failure};
use crate::Io;

/// Sets [`Limits::requests`].
const REQUESTS: &str = "BYWAY_STORAGE_REQUESTS";

/// How soon a wait for the store notices that its operation was stopped.
const STOP_POLL: Duration = Duration::from_millis(100);

/// Encrypting and signing would hold up heartbeats on the worker's own network thread.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let threads = std::thread::available_parallelism().map_or(4, usize::from).clamp(2, 16);
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(threads).thread_name("byway-storage").enable_all();
    builder.build().expect("the system can start threads")
});

static LIMITS: LazyLock<Result<Limits>> = LazyLock::new(|| {
    let text = std::env::var(REQUESTS).unwrap_or_default();
    let requests = if text.trim().is_empty() { Ok(64) } else { text.trim().parse() };
    let Ok(requests @ 1..=1024) = requests else {
        return Err(Error::invalid(format!("{REQUESTS} must be from 1 to 1024, not {text:?}")));
    };
    Ok(Limits { requests, uploads: Semaphore::new(requests), downloads: Semaphore::new(requests) })
});

/// What all the operations of this process may have in flight together.
struct Limits {
    requests: usize,
    /// A permit for each [`upload::PART_BYTES`] that the store has yet to take, and for each part
    /// that it is copying.
    uploads: Semaphore,
    /// A permit for each read. Only reading ahead does without when there is none.
    downloads: Semaphore,
}

struct Bucket {
    store: Arc<Store>,
    prefix: String,
    limits: &'static Limits,
    io: Arc<Io>,
}

/// A key in a bucket, as one operation uses it.
#[derive(Clone)]
struct Object {
    store: Arc<Store>,
    path: Path,
    limits: &'static Limits,
    io: Arc<Io>,
}

pub fn open(scheme: &str, path: &str, io: Arc<Io>) -> Result<(Box<dyn Backend>, Tuning)> {
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    let limits = LIMITS.as_ref().map_err(Error::clone)?;
    let store = connect(scheme, bucket, path, &io)?;
    let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/"));
    let tuning = Tuning {
        block: download::BLOCK_BYTES,
        gap: 1 << 20,
        readers: limits.requests,
        unfinished: limits.requests,
    };
    Ok((Box::new(Bucket { store, prefix: prefix.collect(), limits, io }), tuning))
}

/// What a worker would use to reach a bucket in S3. Blocks.
pub fn s3_access(bucket: &str) -> Result<S3Access> {
    let io = Io::default();
    let store = connect("s3", bucket, bucket, &io)?;
    let access = wait(&io, store.s3.as_ref().expect("it is in S3").access());
    access.map_err(|error| failure(error).context(format_args!("cannot open s3://{bucket}")))
}

fn connect(scheme: &str, bucket: &str, path: &str, io: &Io) -> Result<Arc<Store>> {
    if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c))
    {
        return Err(Error::invalid(format!("{scheme}://{path} names no bucket")));
    }
    wait(io, Store::shared(scheme, bucket))
        .map_err(|error| failure(error).context(format_args!("cannot open {scheme}://{path}")))
}

/// Blocks until the request ends, or drops it once the operation is stopped.
fn wait<T>(io: &Io, request: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    RUNTIME.block_on(async {
        let mut request = std::pin::pin!(request);
        loop {
            match tokio::time::timeout(STOP_POLL, &mut request).await {
                Ok(result) => return result,
                Err(_) => io.check().map_err(io::Error::other)?,
            }
        }
    })
}

fn describe(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let kind = match error {
        NotFound { .. } => ErrorKind::NotFound,
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, with_causes(&error))
}

/// The vendors' libraries leave the reason for an error to its sources.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    // pathwaysutils takes these words for a lost slice.
    let words = ["INTERNAL", "NOT_FOUND", "DEADLINE_EXCEEDED", "DATA_LOSS"];
    words.iter().fold(text, |text, word| text.replace(word, &word.to_lowercase()))
}

/// What a provider of credentials fails with.
fn no_credentials(
    source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> object_store::Error {
    object_store::Error::Generic { store: "credentials", source: source.into() }
}

impl Bucket {
    fn object(&self, key: &str) -> io::Result<Object> {
        let path = Path::parse(format!("{}{key}", self.prefix)).map_err(io::Error::other)?;
        Ok(Object { store: self.store.clone(), path, limits: self.limits, io: self.io.clone() })
    }
}

impl Object {
    fn size(&self) -> io::Result<u64> {
        let head = async { self.store.reads.head(&self.path).await.map_err(describe) };
        Ok(wait(&self.io, head)?.size)
    }
}

impl Backend for Bucket {
    fn open(&self, key: &str) -> io::Result<(Arc<dyn Blob>, u64)> {
        let object = self.object(key)?;
        let len = object.size()?;
        Ok((Arc::new(object), len))
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        Ok(Box::new(Upload::new(self.object(key)?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        copy::copy(&self.object(from)?, &self.object(to)?)?;
        // The file is in place, and a failure now would tell the caller that it is not.
        let _ = self.remove(from);
        Ok(())
    }

    fn list(&self, recursive: bool) -> io::Result<Vec<String>> {
        let prefix = Path::parse(&self.prefix).map_err(io::Error::other)?;
        let (store, prefix) = (&self.store.reads, Some(&prefix));
        let objects: Vec<_> = wait(&self.io, async {
            match recursive {
                true => store.list(prefix).try_collect().await,
                false => store.list_with_delimiter(prefix).await.map(|found| found.objects),
            }
            .map_err(describe)
        })?;
        let keys = objects.iter().filter_map(|o| o.location.as_ref().strip_prefix(&self.prefix));
        Ok(keys.map(String::from).collect())
    }

    /// Also works once the operation is stopped, which is when files are removed.
    fn remove(&self, key: &str) -> io::Result<()> {
        RUNTIME.block_on(self.store.reads.delete(&self.object(key)?.path)).map_err(describe)
    }

    /// An object is durable once the store has taken it.
    fn sync(&self, _folder: &str) -> io::Result<()> {
        Ok(())
    }
}
