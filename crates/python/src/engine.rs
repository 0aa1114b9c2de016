//! One `byway._worker.engine.Engine` as the worker's engine. Its handles are Python objects.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::Bytes;
use byway_array::{DeviceId, ShardSpec};
use byway_protocol::{
    Attribute, Compiled, DeviceInfo, Inspection, Program, Result, ShardLayout, Signature, XlaSource,
};
use byway_worker::{Engine, EngineObject, NewShard, ShardPiece, Started, gloo};
use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::errors::with_python;
use crate::hlo;
use crate::memory::{self, SharedBytes};

/// A shard up to this size is copied sooner than it is borrowed.
const COPIED_BYTES: usize = 16 << 10;

/// From this size on, a shard that is donated never has two copies in memory.
const MOVED_BYTES: usize = 16 << 20;

pub struct JaxEngine {
    /// `None` only while it is being dropped.
    object: Option<Py<PyAny>>,
    sockets: Option<gloo::Sockets>,
    own_memory: Option<u64>,
    queues: bool,
}

/// `byway._worker.engine.Description`.
#[derive(FromPyObject)]
struct Description {
    module: Vec<u8>,
    binary: Option<Vec<u8>>,
    parameter_shardings: Option<Vec<Vec<u8>>>,
    result_shardings: Option<Vec<Vec<u8>>>,
    result_memories: Vec<String>,
    memory_stats: Vec<(String, i64)>,
    fingerprint: Vec<u8>,
}

fn handle(object: Bound<'_, PyAny>) -> EngineObject {
    Arc::new(object.unbind())
}

fn object(handle: &EngineObject) -> &Py<PyAny> {
    handle.downcast_ref().expect("every handle is a Python object")
}

fn is_dense(port: &ShardLayout) -> bool {
    port.layout.is_none() && !port.spec.dtype.is_packed()
}

fn ids(devices: &[DeviceId]) -> Vec<u32> {
    devices.iter().map(|device| device.0).collect()
}

/// `byway._worker.engine.XlaSource`.
fn source<'py>(
    py: Python<'py>,
    source: &XlaSource,
) -> (Bound<'py, PyBytes>, Bound<'py, PyBytes>, Vec<u32>, u32) {
    (
        PyBytes::new(py, &source.module),
        PyBytes::new(py, &source.options),
        ids(&source.devices),
        source.replicas,
    )
}

/// `byway._worker.copies.Piece`.
#[derive(IntoPyObject)]
struct Piece<'a>(&'a Py<PyAny>, usize, &'a Option<Vec<u32>>, Vec<usize>, Vec<usize>, Vec<usize>);

fn piece(piece: &ShardPiece) -> Piece<'_> {
    let ShardPiece { array, shard, port, from, to } = piece;
    let start = from.as_ref().map_or(vec![0; to.origin.len()], |from| from.origin.clone());
    Piece(object(array), *shard, &port.layout, start, to.shape.to_vec(), to.origin.clone())
}

impl JaxEngine {
    pub fn new(object: Py<PyAny>, sockets: Option<gloo::Sockets>) -> Result<Self> {
        let own_memory: Option<u64> =
            with_python(|py| object.bind(py).call_method0("own_memory")?.extract())?;
        let queues = own_memory.is_some()
            && with_python(|py| object.bind(py).call_method0("queues")?.extract())?;
        Ok(Self { object: Some(object), sockets, own_memory, queues })
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        args: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.object.as_ref().expect("it is not being dropped").bind(py).call_method1(method, args)
    }

    fn adopt(
        &self,
        port: &ShardLayout,
        shards: &[(DeviceId, Bytes)],
        copy: bool,
    ) -> Result<EngineObject> {
        let shards: Vec<_> =
            shards.iter().map(|(device, bytes)| (device.0, SharedBytes(bytes.clone()))).collect();
        let args = (memory::spec(&port.spec), &port.layout, shards, copy);
        with_python(|py| self.call(py, "adopt", args).map(handle))
    }

    fn bind(&self, executable: &Py<PyAny>, signature: &Signature) -> Result<EngineObject> {
        let results: Vec<_> =
            signature.results.iter().map(|port| memory::spec(&port.spec)).collect();
        with_python(|py| self.call(py, "bind", (executable, results)).map(handle))
    }
}

impl Engine for JaxEngine {
    fn info(&self) -> Result<DeviceInfo> {
        let (platform, platform_version, kind, target) =
            with_python(|py| self.call(py, "info", ())?.extract())?;
        let attributes = with_python(|py| {
            let all: Vec<(String, Bound<'_, PyAny>)> =
                self.call(py, "attributes", ())?.extract()?;
            let typed = |(name, value): (_, Bound<'_, PyAny>)| match value.extract() {
                Ok(number) => (name, Attribute::Number(number)),
                Err(_) => (name, Attribute::Text(value.to_string())),
            };
            Ok(all.into_iter().map(typed).collect())
        })?;
        Ok(DeviceInfo { platform, platform_version, kind, target, attributes })
    }

    fn own_memory(&self) -> Option<u64> {
        self.own_memory
    }

    fn queues(&self) -> bool {
        self.queues
    }

    fn compile(&self, program: &XlaSource) -> Result<(Compiled, EngineObject)> {
        let (executable, about): (Py<PyAny>, Description) =
            with_python(|py| self.call(py, "compile", (source(py, program),))?.extract())?;
        let mut compiled =
            hlo::describe(&about.module, program.devices.len(), &about.result_memories)?;
        let scratch = about.memory_stats.iter().find(|stat| stat.0 == "temp_size_in_bytes");
        compiled.signature.scratch_bytes = scratch.map_or(0, |stat| stat.1.max(0) as u64);
        let list = |shardings: Vec<Vec<u8>>| shardings.into_iter().map(Bytes::from).collect();
        let loaded = self.bind(&executable, &compiled.signature)?;
        let compiled = Compiled {
            binary: about.binary.map(Bytes::from),
            parameter_shardings: about.parameter_shardings.map(list),
            result_shardings: about.result_shardings.map(list),
            memory_stats: about.memory_stats,
            fingerprint: about.fingerprint.into(),
            ..compiled
        };
        Ok((compiled, loaded))
    }

    fn load(&self, program: &Program) -> Result<EngineObject> {
        let callbacks = program.callbacks.as_ref().map(|c| (c.queue.0, c.group, c.count));
        let executable = with_python(|py| {
            let binary = program.binary.as_ref().map(|binary| PyBytes::new(py, binary));
            Ok(self.call(py, "load", (source(py, &program.source), binary, callbacks))?.unbind())
        })?;
        self.bind(&executable, &program.signature)
    }

    fn inspect(&self, program: &EngineObject) -> Result<Inspection> {
        let (text, costs) =
            with_python(|py| self.call(py, "inspect", (object(program),))?.extract())?;
        Ok(Inspection { text, costs })
    }

    fn import(&self, port: &ShardLayout, shards: &[(DeviceId, Bytes)]) -> Result<EngineObject> {
        self.adopt(port, shards, false)
    }

    fn import_writable(
        &self,
        port: &ShardLayout,
        shards: &[(DeviceId, Bytes)],
        is_unread: Option<&dyn Fn() -> bool>,
    ) -> Result<EngineObject> {
        let is_large = is_dense(port) && port.spec.bytes() >= MOVED_BYTES;
        let Some(is_unread) = is_unread.filter(|_| is_large && self.own_memory.is_none()) else {
            return self.adopt(port, shards, true);
        };
        let devices = Vec::from_iter(shards.iter().map(|shard| shard.0.0));
        let (array, addresses): (Py<PyAny>, Vec<usize>) = with_python(|py| {
            self.call(py, "allocate", (memory::spec(&port.spec), devices))?.extract()
        })?;
        let copies = Vec::from_iter(shards.iter().map(|shard| &shard.1).zip(addresses));
        // SAFETY: `allocate` gave new memory of each shard's size, and `is_unread` says whether
        // anyone can still read the shards.
        unsafe { memory::pour(&copies, is_unread()) };
        Ok(Arc::new(array))
    }

    fn wait_for_array(&self, array: &EngineObject) -> Result<()> {
        with_python(|py| self.call(py, "wait_for", (object(array),)).map(drop))
    }

    fn export(&self, port: &ShardLayout, array: &EngineObject, shard: usize) -> Result<Bytes> {
        if port.spec.bytes() == 0 {
            return Ok(Bytes::new());
        }
        with_python(|py| {
            let is_small = shard == 0 && port.spec.bytes() <= COPIED_BYTES;
            if let Some(view) = is_small.then(|| self.view(port, array)).flatten() {
                return Ok(Bytes::copy_from_slice(&view));
            }
            let args = (object(array), shard, memory::spec(&port.spec), is_dense(port));
            // SAFETY: the lease holds the array, which is copied and not donated while it is read.
            unsafe { memory::borrow(&self.call(py, "lend", args)?) }
        })
    }

    fn view(&self, port: &ShardLayout, array: &EngineObject) -> Option<Bytes> {
        if !is_dense(port) || self.own_memory.is_some() || port.spec.bytes() == 0 {
            return None;
        }
        // An array of several shards offers no buffer, nor does one of bfloat16.
        Python::attach(|py| {
            // SAFETY: the clone keeps the array alive, and an array with a reader is not donated.
            unsafe { memory::view(object(array).bind(py), array.clone(), port.spec.bytes()) }
        })
    }

    fn assemble(&self, spec: &ShardSpec, shards: &[(EngineObject, usize)]) -> Result<EngineObject> {
        let shards: Vec<_> = shards.iter().map(|(array, shard)| (object(array), *shard)).collect();
        with_python(|py| self.call(py, "assemble", (memory::spec(spec), shards)).map(handle))
    }

    fn duplicate(&self, array: &EngineObject) -> Result<EngineObject> {
        with_python(|py| self.call(py, "duplicate", (object(array),)).map(handle))
    }

    fn copy(&self, port: &ShardLayout, shards: &[NewShard]) -> Result<EngineObject> {
        let shards: Vec<_> = shards
            .iter()
            .map(|shard| (shard.device.0, Vec::from_iter(shard.pieces.iter().map(piece))))
            .collect();
        let args = (memory::spec(&port.spec), &port.layout, shards);
        with_python(|py| self.call(py, "copy", args).map(handle))
    }

    fn offload(&self, arrays: &[EngineObject]) -> Result<Vec<EngineObject>> {
        with_python(|py| {
            let args = (PyList::new(py, arrays.iter().map(object))?,);
            self.call(py, "offload", args)?.try_iter()?.map(|array| array.map(handle)).collect()
        })
    }

    fn launch(
        &self,
        program: &EngineObject,
        args: &[EngineObject],
        launch_id: i32,
    ) -> Result<Started> {
        with_python(|py| {
            let args = (PyList::new(py, args.iter().map(object))?, launch_id);
            let launch = || object(program).bind(py).call_method1(intern!(py, "launch"), args);
            let started = match &self.sockets {
                Some(sockets) => sockets.enter(launch),
                None => launch(),
            }?;
            let (results, running): (Bound<'_, PyList>, Option<Bound<'_, PyAny>>) =
                started.extract()?;
            Ok(Started {
                results: results.iter().map(handle).collect(),
                running: running.map(handle),
            })
        })
    }

    fn wait(&self, running: &EngineObject) -> Result<()> {
        with_python(|py| object(running).call_method0(py, intern!(py, "wait")).map(drop))
    }

    fn check(&self, running: Option<&EngineObject>) -> Result<()> {
        with_python(|py| self.call(py, "check", (running.map(object),)).map(drop))
    }

    fn abort(&self, launch_id: i32) {
        self.sockets.iter().for_each(gloo::Sockets::shut_down);
        if let Err(error) = with_python(|py| self.call(py, "poison", (launch_id,)).map(drop)) {
            tracing::debug!("cannot poison launch {launch_id}: {error}");
        }
    }

    fn renew(&self) -> Result<()> {
        with_python(|py| self.call(py, "renew", ()).map(drop))
    }
}

impl Drop for JaxEngine {
    fn drop(&mut self) {
        // Dropping a client blocks while one of its launches is stuck.
        let Some(engine) = self.object.take() else { return };
        let retire = move || with_python(|py| engine.call_method0(py, "retire").map(drop));
        let _ = std::thread::Builder::new().name("byway-retire".into()).spawn(retire);
    }
}
