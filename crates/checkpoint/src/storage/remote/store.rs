//! The clients of a bucket, which the operations of a process share.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use object_store::ObjectStore;
use object_store::multipart::MultipartStore;
use parking_lot::Mutex;

use super::copy::PartCopier;
use super::{aws, google};

/// For this long, further operations reuse a bucket's connections and credentials. Then the
/// user's files are read again, so that new keys take effect without a restart.
const REUSE: Duration = Duration::from_secs(60);

static STORES: LazyLock<Mutex<HashMap<String, Arc<Store>>>> = LazyLock::new(Mutex::default);

/// Two clients, since only some requests can be expected to be answered soon.
pub struct Store {
    /// For reading and deleting.
    pub reads: Box<dyn ObjectStore>,
    /// For uploading and copying.
    pub writes: Box<dyn Writable>,
    /// For a store that copies a large object in parts.
    pub copier: Option<PartCopier>,
    pub s3: Option<aws::Located>,
    made: Instant,
}

pub trait Writable: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Writable for T {}

impl Store {
    pub fn new(reads: impl ObjectStore, writes: impl Writable) -> Self {
        let (reads, writes) = (Box::new(reads), Box::new(writes));
        Self { reads, writes, copier: None, s3: None, made: Instant::now() }
    }

    /// Safe to cancel.
    pub async fn shared(scheme: &str, bucket: &str) -> io::Result<Arc<Self>> {
        let name = format!("{scheme}://{bucket}");
        STORES.lock().retain(|_, store| store.made.elapsed() < REUSE);
        if let Some(store) = STORES.lock().get(&name) {
            return Ok(store.clone());
        }
        let store = Arc::new(match scheme {
            "s3" => aws::connect(bucket).await?,
            _ => google::connect(bucket)?,
        });
        STORES.lock().insert(name, store.clone());
        Ok(store)
    }
}
