//! `pathwaysutils.experimental.reshard`: moves each argument to another sharding.

use byway_array::{ArraySpec, DeviceList, MemoryKind, Sharding};
use byway_controller::{Plan, Value};
use byway_ifrt::tiling_from_hlo;
use byway_protocol::{Error, Result};
use serde::Deserialize;

use super::{Context, FinalStep, Place, Planner, from_base64};

#[derive(Deserialize)]
pub struct Request {
    #[serde(default)]
    donate_input: bool,
    in_sharding: Vec<Place>,
    out_sharding: Vec<Place>,
}

struct Reshard {
    source: DeviceList,
    donate: bool,
    targets: Vec<(DeviceList, MemoryKind, Vec<u8>)>,
}

pub fn compile(request: Request) -> Result<Box<dyn Planner>> {
    let first =
        request.in_sharding.first().ok_or_else(|| Error::invalid("no arrays to reshard"))?;
    let target = |place: &Place| {
        let memory = MemoryKind::from_name(place.memory_kind.as_deref().unwrap_or_default())?;
        Ok((place.devices.list()?, memory, from_base64(&place.xla_hlo_sharding)?))
    };
    let targets = request.out_sharding.iter().map(target).collect::<Result<_>>()?;
    Ok(Box::new(Reshard { source: first.devices.list()?, donate: request.donate_input, targets }))
}

impl Planner for Reshard {
    fn name(&self) -> String {
        "reshard".into()
    }

    fn devices(&self) -> DeviceList {
        self.source.clone()
    }

    fn donated(&self) -> Vec<u32> {
        (0..self.targets.len() as u32).filter(|_| self.donate).collect()
    }

    fn plan(&self, _: Context<'_>, plan: &mut Plan, args: Vec<Value>) -> Result<FinalStep> {
        let (wanted, given) = (self.targets.len(), args.len());
        if wanted != given {
            return Err(Error::invalid(format!("this reshard takes {wanted} arrays, not {given}")));
        }
        for (arg, (devices, memory, hlo)) in args.into_iter().zip(&self.targets) {
            let (dtype, shape) = (arg.spec().dtype(), arg.spec().shape().clone());
            let tiling = tiling_from_hlo(hlo, &shape, devices.len())?;
            let sharding = Sharding { devices: devices.clone(), memory: *memory, tiling };
            let result = plan.reshard(arg, ArraySpec::new(dtype, shape, sharding)?);
            plan.results.push(result);
        }
        Ok(FinalStep::None)
    }
}
