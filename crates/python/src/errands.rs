//! What a worker does on its machine for a client that may be on another.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use bytes::Bytes;
use byway_link::{Errand, Error, Result, decode, encode};
use byway_worker::{Feature, blocking};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tempfile::TempDir;

/// How the names of the variables begin that XLA and its libraries read.
const XLA_VARIABLES: [&str; 13] = [
    "XLA_",
    "NCCL_",
    "NVSHMEM_",
    "GLOO_",
    "CUDA_VISIBLE_",
    "CUDA_DEVICE_",
    "CUDA_LAUNCH_",
    "CUDA_MODULE_",
    "LIBTPU_",
    "TF_GPU_",
    "TF_FORCE_",
    "TF_CUDNN_",
    "NVIDIA_TF32_",
];

#[derive(Default)]
pub struct Errands {
    folders: Mutex<BTreeMap<String, TempDir>>,
}

/// Whether a variable matters where XLA runs.
#[pyfunction]
pub fn concerns_xla(name: &str) -> bool {
    XLA_VARIABLES.iter().any(|prefix| name.starts_with(prefix))
}

impl Feature for Errands {
    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(blocking(move || match decode(&body)? {
            Errand::Environment => {
                // Not the present values: the engine adds flags of its own.
                let text = String::from_utf8_lossy(&fs::read("/proc/self/environ")?).into_owned();
                let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
                let wanted: BTreeMap<_, _> = pairs.filter(|(name, _)| concerns_xla(name)).collect();
                Ok(serde_json::json!(wanted).to_string().into())
            }
            Errand::MakeFolder => {
                let folder = TempDir::with_prefix("byway-")?;
                let path = folder.path().to_string_lossy().into_owned();
                self.folders.lock().insert(path.clone(), folder);
                Ok(encode(&path))
            }
            Errand::CollectFolder(path) => {
                let folder = self.folders.lock().remove(&path);
                let folder = folder.ok_or_else(|| Error::invalid("the folder is gone"))?;
                let mut files = Vec::new();
                for entry in fs::read_dir(&folder)?.flatten().filter(|e| e.path().is_file()) {
                    let name = Bytes::from(entry.file_name().into_encoded_bytes());
                    files.push((name, Bytes::from(fs::read(entry.path())?)));
                }
                Ok(encode(&files))
            }
        }))
    }
}
