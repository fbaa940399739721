//! One open perfmon source.

#![allow(unsafe_code, reason = "three requests take buffers that the layout sizes")]

use std::io;

use abi::perfmon::*;
use anyhow::{Context, Result, anyhow};
use zerocopy::{FromBytes, IntoBytes};

use super::catalog::{EventInfo, SourceInfo};
use crate::node::Node;

pub struct Source {
    node: Node,
    layout: Layout,
}

impl Source {
    pub fn open(info: &SourceInfo, is_writable: bool) -> Result<Self> {
        let path = format!("/dev/perfmon_{}", info.name);
        let explain = |error: anyhow::Error| match error.downcast_ref().and_then(error_number) {
            Some(libc::ETXTBSY) => anyhow!("another process owns {path}; wait for it to end"),
            Some(libc::EMFILE) => anyhow!("{path} is open {MAX_OPENS} times already; close one"),
            _ => error,
        };
        let node = Node::open(&path, "perfmon", is_writable).map_err(explain)?;
        let mut layout = Layout::default();
        node.call(IOC_GET_LAYOUT, &mut layout).context("cannot read the source's layout")?;
        Ok(Self { node, layout })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn register_names(&self) -> Result<Vec<String>> {
        // SAFETY: the driver writes one name for each register.
        let names = unsafe { self.read_array(IOC_LIST_REGS, self.layout.register_count.into()) };
        Ok(names.context("cannot list the registers")?.iter().map(text).collect())
    }

    pub fn attribute_names(&self) -> Result<Vec<String>> {
        // SAFETY: the driver writes one name for each attribute.
        let names = unsafe { self.read_array(IOC_LIST_ATTRS, self.layout.attribute_count.into()) };
        Ok(names.context("cannot list the attributes")?.iter().map(text).collect())
    }

    /// Each unit's counters.
    pub fn counters(&self) -> Result<Vec<Vec<u64>>> {
        let registers = usize::from(self.layout.register_count);
        let count = usize::from(self.layout.unit_count) * registers;
        // SAFETY: the driver writes one value for each register of each unit.
        let values = unsafe { self.read_array::<u64>(IOC_SAMPLE_REGS, count) };
        let first = registers - usize::from(self.layout.counter_count);
        let values = values.context("cannot read the counters")?;
        Ok(values.chunks(registers).map(|unit| unit[first..].to_vec()).collect())
    }

    pub fn add_event(&self, info: &EventInfo, counter: u16) -> Result<()> {
        let mut event = Event { number: info.number, counter, ..Event::default() };
        event.name[..info.name.len()].copy_from_slice(info.name.as_bytes());
        self.node
            .call(IOC_ADD_EVENT, &mut event)
            .with_context(|| format!("cannot count {}", info.name))
    }

    pub fn set_attribute(&self, mut attribute: Attribute) -> Result<()> {
        let name = text(&attribute.name);
        self.node.call(IOC_SET_ATTR, &mut attribute).map_err(|error| match error_number(&error) {
            Some(libc::EPERM) => {
                anyhow!("cannot set {name}: the host gave `--device perfmon,attributes=off`")
            }
            Some(libc::EALREADY) => anyhow!("{name} is given twice; keep one"),
            _ => anyhow!("cannot set {name}: {error}"),
        })
    }

    pub fn configure(&self) -> Result<()> {
        self.node.call(IOC_CONFIGURE, &mut ()).map_err(|error| match error_number(&error) {
            Some(libc::EINVAL) => anyhow!("an attribute sets a bit that has no meaning; clear it"),
            _ => anyhow!("cannot start the counters: {error}"),
        })
    }

    /// # Safety
    ///
    /// `request` must write no more than `count` items.
    unsafe fn read_array<T>(&self, request: u32, count: usize) -> io::Result<Vec<T>>
    where
        T: FromBytes + IntoBytes + Clone,
    {
        let mut items = vec![T::new_zeroed(); count];
        // SAFETY: the caller vouches for the count.
        unsafe { self.node.call_unchecked(request, items.as_mut_bytes()) }.map(|()| items)
    }
}

pub fn text(name: &Name) -> String {
    String::from_utf8_lossy(name.trimmed()).into_owned()
}

fn error_number(error: &io::Error) -> Option<i32> {
    error.raw_os_error()
}
