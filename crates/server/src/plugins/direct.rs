//! The programs that give direct uploads and downloads their places among a session's requests.
//!
//! The bytes travel on the package's own connection, in `admin/direct.rs`. A run's launch id is the
//! ticket that pairs it with them. `byway/_patches/direct.py` writes the programs.

use byway_array::{ArraySpec, DType, DeviceList, Shape};
use byway_controller::{Plan, Value};
use byway_protocol::{Error, HostPart, Result};
use serde::Deserialize;

use super::{Context, Devices, FinalStep, Place, Planner};

#[derive(Deserialize)]
pub struct DownloadRequest {
    devices: Devices,
}

#[derive(Deserialize)]
pub struct UploadRequest {
    place: Place,
    dtype: String,
    shape: Vec<usize>,
    /// The devices that get each part.
    parts: Vec<Devices>,
}

struct Download(DeviceList);

struct Upload {
    spec: ArraySpec,
    parts: Vec<DeviceList>,
}

pub fn download(request: DownloadRequest) -> Result<Box<dyn Planner>> {
    Ok(Box::new(Download(request.devices.list()?)))
}

pub fn upload(request: UploadRequest) -> Result<Box<dyn Planner>> {
    let UploadRequest { place, dtype, shape, parts } = request;
    let unknown = || Error::invalid(format!("there is no dtype {dtype:?}"));
    let (dtype, shape) = (DType::from_name(&dtype).ok_or_else(unknown)?, Shape::new(shape)?);
    let sharding = place.sharding(&shape)?;
    let parts = parts.iter().map(Devices::list).collect::<Result<_>>()?;
    Ok(Box::new(Upload { spec: ArraySpec::new(dtype, shape, sharding)?, parts }))
}

impl Planner for Download {
    fn name(&self) -> String {
        "a download".into()
    }

    fn devices(&self) -> DeviceList {
        self.0.clone()
    }

    fn shows_ticket(&self) -> bool {
        true
    }

    fn plan(&self, _: Context<'_>, _: &mut Plan, _: Vec<Value>) -> Result<FinalStep> {
        Ok(FinalStep::None)
    }
}

impl Planner for Upload {
    fn name(&self) -> String {
        "an upload".into()
    }

    fn devices(&self) -> DeviceList {
        self.spec.devices().clone()
    }

    fn plan(&self, context: Context<'_>, plan: &mut Plan, _: Vec<Value>) -> Result<FinalStep> {
        let parts = self.parts.iter().zip(0..).map(|(devices, part)| HostPart {
            host_buffer: context.ticket.host_buffer(part),
            devices: devices.to_vec(),
            strides: None,
        });
        plan.results = vec![plan.upload(self.spec.clone(), parts.collect())];
        Ok(FinalStep::None)
    }
}
