//! Packs small arrays into one for a download, and unpacks such an upload.
//!
//! A pack is an array of bytes with the sharding of the arrays in it. Each of its shards holds their
//! shards on that device, one after the other. `byway/_patches/packing.py` writes the programs.

use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceList, MemoryKind, Shape, Sharding, Tiling};
use byway_controller::{Bodies, FeatureTask, Plan, Rerun, Value};
use byway_protocol::{Error, PACKING, PackingTask, Result, encode};
use serde::Deserialize;

use super::{Context, FinalStep, Place, Planner};

#[derive(Deserialize)]
pub struct Request {
    place: Place,
    shape: Vec<usize>,
    /// The dtype and shape of each array to unpack.
    #[serde(default)]
    arrays: Vec<(String, Vec<usize>)>,
}

struct Packing {
    task: PackingTask,
    devices: DeviceList,
    outputs: Vec<Arc<ArraySpec>>,
}

pub fn compile(task: PackingTask, request: Request) -> Result<Box<dyn Planner>> {
    let shape = Shape::new(request.shape)?;
    let sharding = request.place.sharding(&shape)?;
    let outputs = match task {
        PackingTask::Pack => vec![Ok(ArraySpec::new(DType::U8, shape, sharding.clone())?)],
        PackingTask::Unpack => request.arrays.into_iter().map(|it| inside(&sharding, it)).collect(),
    };
    let outputs = outputs.into_iter().map(|spec| spec.map(Arc::new)).collect::<Result<_>>()?;
    Ok(Box::new(Packing { task, devices: sharding.devices, outputs }))
}

/// The type of an array in a pack. Its leading axes are cut as the pack's are, and no others.
fn inside(pack: &Sharding, (name, shape): (String, Vec<usize>)) -> Result<ArraySpec> {
    let dtype = DType::from_name(&name).filter(|dtype| dtype.bits() >= 8);
    let dtype = dtype.ok_or_else(|| Error::invalid(format!("a pack cannot hold {name:?}")))?;
    let mut sharding = Sharding { memory: MemoryKind::Device, ..pack.clone() };
    if let Tiling::Grid { tiles, .. } = &mut sharding.tiling {
        if tiles.iter().skip(shape.len()).any(|&count| count > 1) {
            return Err(Error::invalid(format!("{tiles:?} tiles do not fit shape {shape:?}")));
        }
        *tiles = Shape::new((0..shape.len()).map(|n| *tiles.get(n).unwrap_or(&1)).collect())?;
    }
    Ok(ArraySpec::new(dtype, Shape::new(shape)?, sharding)?)
}

impl Planner for Packing {
    fn name(&self) -> String {
        match self.task {
            PackingTask::Pack => "jax.device_get".into(),
            PackingTask::Unpack => "an upload".into(),
        }
    }

    fn devices(&self) -> DeviceList {
        self.devices.clone()
    }

    fn plan(&self, _: Context<'_>, plan: &mut Plan, inputs: Vec<Value>) -> Result<FinalStep> {
        plan.results = plan.task(FeatureTask {
            feature: PACKING.into(),
            label: self.name().into(),
            bodies: Bodies::Shared(self.devices(), encode(&self.task)),
            inputs,
            outputs: self.outputs.clone(),
            lane: None,
            rerun: Rerun::Always,
        });
        Ok(FinalStep::None)
    }
}
