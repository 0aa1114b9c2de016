//! What a worker does on its machine for a client that may be on another.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{Error, HostRequest, Result, decode, encode};
use byway_worker::{Feature, blocking};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tempfile::TempDir;

const GPUS: &[&str] = &["cuda", "rocm"];

/// How the names of the variables begin that XLA and its libraries read, and on which platforms.
/// The first entry that fits a name decides, and one without platforms holds on all.
const XLA_VARIABLES: [(&str, &[&str]); 15] = [
    ("XLA_PYTHON_CLIENT_", GPUS),
    ("XLA_CLIENT_", GPUS),
    ("XLA_", &[]),
    ("GLOO_", &["cpu"]),
    ("NCCL_", GPUS),
    ("NVSHMEM_", GPUS),
    ("CUDA_VISIBLE_", GPUS),
    ("CUDA_DEVICE_", GPUS),
    ("CUDA_LAUNCH_", GPUS),
    ("CUDA_MODULE_", GPUS),
    ("TF_GPU_", GPUS),
    ("TF_FORCE_", GPUS),
    ("TF_CUDNN_", GPUS),
    ("NVIDIA_TF32_", GPUS),
    ("LIBTPU_", &["tpu"]),
];

#[derive(Default)]
pub struct Host {
    folders: Mutex<BTreeMap<String, TempDir>>,
}

/// Whether a variable matters where XLA runs on this platform, or on any.
#[pyfunction]
pub fn concerns_xla(name: &str, platform: Option<&str>) -> bool {
    let entry = XLA_VARIABLES.iter().find(|(prefix, _)| name.starts_with(prefix));
    entry.is_some_and(|(_, own)| own.is_empty() || platform.is_none_or(|it| own.contains(&it)))
}

impl Feature for Host {
    fn query(self: Arc<Self>, body: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(blocking(move || match decode(&body)? {
            HostRequest::Environment => {
                // Not the present values: the engine adds flags of its own.
                let text = String::from_utf8_lossy(&fs::read("/proc/self/environ")?).into_owned();
                let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
                let wanted: BTreeMap<_, _> =
                    pairs.filter(|(name, _)| concerns_xla(name, None)).collect();
                Ok(serde_json::json!(wanted).to_string().into())
            }
            HostRequest::MakeFolder => {
                let folder = TempDir::with_prefix("byway-")?;
                let path = folder.path().to_string_lossy().into_owned();
                self.folders.lock().insert(path.clone(), folder);
                Ok(encode(&path))
            }
            HostRequest::CollectFolder(path) => {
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
