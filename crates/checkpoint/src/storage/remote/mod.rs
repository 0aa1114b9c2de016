//! A prefix in S3 or Google Cloud Storage. Credentials and endpoints come from the environment.

use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock};

use byway_link::{Error, Result};
use object_store::aws::AmazonS3Builder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use super::{Backend, Blob, Sink, Tuning, failure};

/// The size of an upload's parts. Each upload holds two, and may have 10,000.
const PART_BYTES: usize = 8 << 20;

/// Encrypting and signing would hold up heartbeats on the worker's own network thread.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(4).thread_name("byway-storage").enable_all();
    builder.build().expect("the system can start threads")
});

struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: String,
}

struct Object {
    store: Arc<dyn ObjectStore>,
    path: Path,
}

/// An object that fits in one part is sent in one request.
struct Upload {
    object: Object,
    part: Vec<u8>,
    parts: Option<Box<dyn MultipartUpload>>,
    sending: Option<JoinHandle<object_store::Result<()>>>,
}

pub fn open(scheme: &str, path: &str) -> Result<(Box<dyn Backend>, Tuning)> {
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    if bucket.is_empty() {
        return Err(Error::invalid(format!("{scheme}://{path} names no bucket")));
    }
    let _runtime = RUNTIME.enter();
    let store: object_store::Result<Arc<dyn ObjectStore>> = match scheme {
        "s3" => {
            AmazonS3Builder::from_env().with_bucket_name(bucket).build().map(|s| Arc::new(s) as _)
        }
        _ => {
            let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
            builder.build().map(|store| Arc::new(store) as _)
        }
    };
    let store = store.map_err(|error| failure(describe(error)))?;
    let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/"));
    let tuning = Tuning { block: 4 << 20, gap: 1 << 20, readers: 12 };
    Ok((Box::new(Bucket { store, prefix: prefix.collect() }), tuning))
}

fn wait<T>(request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
    RUNTIME.block_on(request).map_err(describe)
}

fn describe(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let kind = match error {
        NotFound { .. } => ErrorKind::NotFound,
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    // pathwaysutils takes these words for a lost slice.
    let words = ["INTERNAL", "NOT_FOUND", "DEADLINE_EXCEEDED", "DATA_LOSS"];
    let lower = |text: String, word: &&str| text.replace(word, &word.to_lowercase());
    io::Error::new(kind, words.iter().fold(error.to_string(), lower))
}

impl Bucket {
    fn object(&self, key: &str) -> io::Result<Object> {
        let path = Path::parse(format!("{}{key}", self.prefix)).map_err(io::Error::other)?;
        Ok(Object { store: self.store.clone(), path })
    }
}

impl Backend for Bucket {
    fn open(&self, key: &str) -> io::Result<(Arc<dyn Blob>, u64)> {
        let object = self.object(key)?;
        let len = wait(self.store.head(&object.path))?.size;
        Ok((Arc::new(object), len))
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        let object = self.object(key)?;
        Ok(Box::new(Upload { object, part: Vec::new(), parts: None, sending: None }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        wait(self.store.rename(&self.object(from)?.path, &self.object(to)?.path))
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        wait(self.store.delete(&self.object(key)?.path))
    }

    /// An object is durable once the store has taken it.
    fn sync(&self, _folder: &str) -> io::Result<()> {
        Ok(())
    }
}

impl Blob for Object {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        if into.is_empty() {
            return Ok(());
        }
        let bytes = wait(self.store.get_range(&self.path, offset..offset + into.len() as u64))?;
        io::Read::read_exact(&mut &bytes[..], into)
    }
}

impl Upload {
    /// Starts sending the part, once the one before it has arrived.
    fn send(&mut self) -> io::Result<()> {
        self.settle()?;
        let parts = match &mut self.parts {
            Some(parts) => parts,
            none => none.insert(wait(self.object.store.put_multipart(&self.object.path))?),
        };
        self.sending = Some(RUNTIME.spawn(parts.put_part(std::mem::take(&mut self.part).into())));
        Ok(())
    }

    fn settle(&mut self) -> io::Result<()> {
        self.sending.take().map_or(Ok(()), |sending| RUNTIME.block_on(sending)?.map_err(describe))
    }
}

impl Sink for Upload {
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.part.len() == PART_BYTES {
                self.send()?;
                self.part.reserve_exact(PART_BYTES);
            }
            let (now, later) = bytes.split_at(bytes.len().min(PART_BYTES - self.part.len()));
            self.part.extend_from_slice(now);
            bytes = later;
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        if self.parts.is_none() {
            let whole = std::mem::take(&mut self.part);
            return wait(self.object.store.put(&self.object.path, whole.into())).map(drop);
        }
        self.send()?;
        self.settle()?;
        wait(self.parts.as_mut().expect("parts have been sent").complete())?;
        self.parts = None;
        Ok(())
    }
}

/// A store keeps, and bills for, the parts of an upload that is neither completed nor aborted.
impl Drop for Upload {
    fn drop(&mut self) {
        self.sending.iter().for_each(JoinHandle::abort);
        if let Some(mut parts) = self.parts.take() {
            RUNTIME.spawn(async move { parts.abort().await });
        }
    }
}
