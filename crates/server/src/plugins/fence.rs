//! A program that does nothing. The answer to its compile request shows the client that all its
//! earlier requests have been taken.

use byway_array::{DeviceId, DeviceList};
use byway_controller::{Plan, Value};
use byway_protocol::Result;

use super::{Context, FinalStep, Planner};

pub struct Fence;

impl Planner for Fence {
    fn name(&self) -> String {
        "fence".into()
    }

    fn devices(&self) -> DeviceList {
        DeviceList::single(DeviceId(0))
    }

    fn plan(&self, _: Context<'_>, _: &mut Plan, _: Vec<Value>) -> Result<FinalStep> {
        Ok(FinalStep::None)
    }
}
