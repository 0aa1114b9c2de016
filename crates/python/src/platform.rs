//! jaxlib's CPU client, or a PJRT plugin, as a worker's platform.

use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{
    CallSite, CallbackQueueId, ControllerRequest, Result, SessionId, Topology, digest,
};
use byway_worker::{Engine, Platform, Setup};
use prost::Message;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::engine::JaxEngine;
use crate::errors::{to_python, with_python};

const ENGINE: &str = "byway._worker.engine";
const PLUGIN: &str = "byway._worker.plugin";
const GLOBAL_TOPOLOGY: &str = "cpu:global_topology/cpu";

/// XLA numbers the CPU devices of node `n` from `n` times this.
const DEVICES_PER_NODE: u32 = 2048;

pub struct Jaxlib {
    /// The Python module that makes its engines.
    module: &'static str,
    name: String,
    devices: u32,
    first_gpu: Option<u32>,
}

/// A worker's place in the cluster, and its way to the controller, for the Python side.
#[pyclass(frozen, module = "byway._native")]
pub struct Place(pub Setup);

#[derive(Message)]
struct GlobalTopology {
    #[prost(message, repeated, tag = "1")]
    processes: Vec<Node>,
}

#[derive(Message)]
struct Node {
    #[prost(uint32, tag = "1")]
    process_id: u32,
    #[prost(message, repeated, tag = "3")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(uint32, tag = "1")]
    local_device_ordinal: u32,
    #[prost(uint32, tag = "4")]
    global_device_id: u32,
    #[prost(string, tag = "8")]
    device_kind: String,
    #[prost(string, tag = "9")]
    to_string: String,
    #[prost(string, tag = "10")]
    debug_string: String,
}

/// Node 0 would wait to gather the topology itself, so nodes are numbered from 1.
fn node(worker: byway_protocol::WorkerId) -> u32 {
    worker.0 + 1
}

impl Jaxlib {
    /// Loads jaxlib, and fails if it cannot serve this platform.
    pub fn new(platform: &str, devices: Option<u32>, share: byway_cli::Share) -> Result<Self> {
        let module = if platform == "cpu" { ENGINE } else { PLUGIN };
        let args = (platform, devices, (share.index, share.count));
        let (name, devices) =
            with_python(|py| py.import(module)?.call_method1("load", args)?.extract())?;
        let is_gpu = ["cuda", "gpu", "rocm"].contains(&platform);
        let first_gpu = is_gpu.then(|| share.index.saturating_mul(devices));
        Ok(Self { module, name, devices, first_gpu })
    }
}

impl Platform for Jaxlib {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn device_count(&self) -> u32 {
        self.devices
    }

    fn first_gpu(&self) -> Option<u32> {
        self.first_gpu
    }

    fn move_to_gpu(&self, first: u32) -> Result<()> {
        let args = (first, self.devices);
        with_python(|py| py.import(PLUGIN)?.call_method1("move_to_gpu", args).map(drop))
    }

    fn keeps_engine(&self) -> bool {
        self.module == PLUGIN
    }

    fn preset(&self, key: &str, topology: &Topology) -> Option<Bytes> {
        let nodes = topology.workers().map(|worker| {
            let device = |(id, local_device_ordinal)| Device {
                local_device_ordinal,
                global_device_id: node(worker) * DEVICES_PER_NODE + local_device_ordinal,
                device_kind: "cpu".into(),
                to_string: format!("CpuDevice(id={id})"),
                debug_string: format!("cpu:{id}"),
            };
            Node {
                process_id: node(worker),
                devices: topology.devices(worker).zip(0..).map(device).collect(),
            }
        });
        (key == GLOBAL_TOPOLOGY)
            .then(|| GlobalTopology { processes: nodes.collect() }.encode_to_vec().into())
    }

    fn start(&self, setup: &Setup) -> Result<Arc<dyn Engine>> {
        let start = |py: Python<'_>| {
            Ok(py.import(self.module)?.call_method1("Engine", (Place(setup.clone()),))?.unbind())
        };
        let (object, sockets) = byway_worker::gloo::Sockets::made_by(|| with_python(start));
        // A plugin's listeners are not Gloo's.
        let (object, sockets) = (object?, sockets.filter(|_| !self.keeps_engine()));
        sockets.iter().for_each(|sockets| sockets.check_admission());
        if let Some(sockets) = sockets.as_ref().filter(|_| !setup.ip.is_loopback()) {
            sockets.keep_alive(setup.uplink.silence_timeout());
        }
        Ok(Arc::new(JaxEngine::new(object, sockets)?))
    }

    fn host_thread(&self, body: Box<dyn FnOnce() + Send>) {
        // The outer attachment keeps the thread's Python state, which makes the inner ones cheap.
        Python::attach(|py| py.detach(body));
    }

    fn collect_garbage(&self) {
        // Attaching is what releases the objects that other threads have dropped.
        let _ = with_python(|py| py.import(ENGINE)?.call_method0("collect_garbage").map(drop));
    }
}

#[pymethods]
impl Place {
    #[getter]
    fn worker(&self) -> u32 {
        self.0.worker.0
    }

    #[getter]
    fn node(&self) -> u32 {
        node(self.0.worker)
    }

    #[getter]
    fn device_counts(&self) -> Vec<usize> {
        self.0.topology.workers().map(|worker| self.0.topology.devices(worker).len()).collect()
    }

    #[getter]
    fn ip(&self) -> String {
        self.0.ip.to_string()
    }

    #[getter]
    fn store(&self) -> &str {
        &self.0.store
    }

    /// Has a client run one of its callbacks. A launch gives its id, the number of the callback, and
    /// the bytes that tell this call from its others.
    #[pyo3(signature = (queue, body, site=None))]
    fn call_back<'py>(
        &self,
        py: Python<'py>,
        queue: u64,
        body: &[u8],
        site: Option<(i32, u32, Bound<'py, PyBytes>)>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let question = ControllerRequest::Callback {
            queue: CallbackQueueId(queue),
            body: Bytes::copy_from_slice(body),
            site: site.map(|(launch, index, key)| CallSite {
                launch,
                index,
                digest: digest(key.as_bytes()),
            }),
        };
        Ok(PyBytes::new(py, &self.ask(py, question)?))
    }

    /// Raises if an earlier worker in this slot had made the state that a session knows as `key`.
    fn claim(&self, py: Python<'_>, session: u64, key: u64) -> PyResult<()> {
        self.ask(py, ControllerRequest::Claim(SessionId(session), key)).map(drop)
    }
}

impl Place {
    fn ask(&self, py: Python<'_>, question: ControllerRequest) -> PyResult<Bytes> {
        py.detach(|| self.0.uplink.ask_blocking(question)).map_err(to_python)
    }
}
