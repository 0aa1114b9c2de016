//! The programs that are not for XLA. Each becomes a [`Planner`].
//!
//! A plugin program is JSON with one top-level key, which names its plugin. pathwaysutils mixes
//! camelCase and snake_case, so all keys reach a plugin in snake_case.

mod colocated;
mod direct;
mod fence;
mod packing;
mod persistence;
mod planner;
mod profile;
mod reduction;
mod reshard;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use byway_array::{DeviceId, DeviceList, MemoryKind, Shape, Sharding};
use byway_ifrt::{Cluster, ColocatedProgram, tiling_from_hlo};
use byway_protocol::{Code, Error, PackingTask, Result, SessionId};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::colocated::Runs as ColocatedRuns;
pub use self::planner::{Context, FinalStep, Planner};
use crate::driver::Driver;
use crate::observe::Tracer;

#[derive(Clone)]
pub struct Plugins {
    driver: Driver,
    tracer: Tracer,
    committers: persistence::Committers,
}

impl Plugins {
    pub fn new(driver: Driver, tracer: Tracer) -> Self {
        Self { driver, tracer, committers: Default::default() }
    }

    pub fn compile_colocated(
        &self,
        session: SessionId,
        program: ColocatedProgram,
        runs: ColocatedRuns,
    ) -> Result<Box<dyn Planner>> {
        colocated::compile(&self.driver, session, program, runs)
    }

    pub fn compile(&self, cluster: &Cluster, text: &[u8]) -> Result<Box<dyn Planner>> {
        let program: Value = serde_json::from_slice(text)
            .map_err(|error| Error::invalid(format!("a plugin program must be JSON: {error}")))?;
        let entries = program.as_object().filter(|entries| entries.len() == 1);
        let Some((key, request)) = entries.and_then(|entries| entries.iter().next()) else {
            return Err(Error::invalid("a plugin program must be an object with one key"));
        };
        match snake_case(key).as_str() {
            "profile_request" => {
                profile::compile(&self.driver, &self.tracer, cluster, key, request)
            }
            "reduction_request" => reduction::compile(&self.driver, parse(key, request)?),
            "bulk_persistence_write_request" => self.committers.save(parse(key, request)?),
            "bulk_persistence_read_request" => self.committers.restore(parse(key, request)?),
            "persistence_write_request" => {
                self.committers.save(persistence::single(parse(key, request)?))
            }
            "persistence_read_request" => {
                self.committers.restore(persistence::single(parse(key, request)?))
            }
            "pack_request" => packing::compile(PackingTask::Pack, parse(key, request)?),
            "unpack_request" => packing::compile(PackingTask::Unpack, parse(key, request)?),
            "upload_request" => direct::upload(parse(key, request)?),
            "download_request" => direct::download(parse(key, request)?),
            "fence_request" => Ok(Box::new(fence::Fence)),
            "reshard_request" => reshard::compile(parse(key, request)?),
            _ => Err(Error::new(Code::Unimplemented, format!("byway has no plugin for {key:?}"))),
        }
    }
}

fn parse<T: DeserializeOwned>(key: &str, request: &Value) -> Result<T> {
    serde_json::from_value(with_snake_keys(request))
        .map_err(|error| Error::invalid(format!("malformed {key}: {error}")))
}

fn with_snake_keys(value: &Value) -> Value {
    match value {
        Value::Object(entries) => {
            entries.iter().map(|(k, v)| (snake_case(k), with_snake_keys(v))).collect()
        }
        Value::Array(items) => items.iter().map(with_snake_keys).collect(),
        other => other.clone(),
    }
}

fn snake_case(key: &str) -> String {
    let letters = key
        .chars()
        .flat_map(|c| [c.is_ascii_uppercase().then_some('_'), Some(c.to_ascii_lowercase())]);
    letters.flatten().collect()
}

/// A list of devices as pathwaysutils writes it.
#[derive(Deserialize)]
struct Devices {
    device_ids: Vec<u32>,
}

impl Devices {
    fn list(&self) -> Result<DeviceList> {
        Ok(DeviceList::new(self.device_ids.iter().copied().map(DeviceId).collect())?)
    }
}

/// A sharding as pathwaysutils writes it.
#[derive(Deserialize)]
struct Place {
    devices: Devices,
    xla_hlo_sharding: String,
    memory_kind: Option<String>,
}

impl Place {
    fn sharding(&self, shape: &Shape) -> Result<Sharding> {
        let devices = self.devices.list()?;
        let memory = MemoryKind::from_name(self.memory_kind.as_deref().unwrap_or_default())?;
        let tiling = tiling_from_hlo(&from_base64(&self.xla_hlo_sharding)?, shape, devices.len())?;
        Ok(Sharding { devices, memory, tiling })
    }
}

fn from_base64(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(text)
        .map_err(|error| Error::invalid(format!("malformed base64: {error}")))
}
