//! Telling which cloud this machine is in, without a request.
//!
//! A metadata service has a fixed address. Elsewhere that address may swallow requests, so waiting for it would slow
//! every machine that has none.

use std::fs::read_to_string;

/// What the firmware says under `name`. Empty where there is none to ask, as in some sandboxes.
fn firmware(name: &str) -> String {
    read_to_string(format!("/sys/class/dmi/id/{name}")).unwrap_or_default()
}

pub(super) fn is_ec2() -> bool {
    // The older instances, which run on Xen, have no vendor's name.
    firmware("sys_vendor").starts_with("Amazon EC2")
        || read_to_string("/sys/hypervisor/uuid").is_ok_and(|uuid| uuid.starts_with("ec2"))
}

pub(super) fn is_google() -> bool {
    firmware("product_name").starts_with("Google")
}

pub(super) fn is_azure() -> bool {
    // The same on all of Azure's machines. The vendor's name would also match any other Hyper-V guest.
    firmware("chassis_asset_tag").trim() == "7783-7084-3265-9085-8269-3286-77"
}
