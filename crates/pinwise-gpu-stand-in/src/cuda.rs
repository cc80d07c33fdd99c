//! The calls of `cuda.h` that pinwise makes. A context's handle is its GPU's number plus one.

use std::ffi::{c_char, c_int, c_uint};

use crate::{
    machine::{
        CURRENT, Failure, GPUS, Outcome, Source, bus_id, current, error_name, exports, machine,
        put_text, require,
    },
    sys,
};

fn finish(outcome: Outcome) -> c_int {
    outcome.err().map_or(0, |failure| failure as c_int)
}

fn initialized() -> Outcome {
    require(machine().is_initialized, Failure::NotInitialized)
}

fn known(gpu: c_int) -> Outcome<c_int> {
    initialized()?;
    require((0..GPUS).contains(&gpu), Failure::InvalidDevice).map(|()| gpu)
}

exports! {
    finish;

    fn cuInit(flags: c_uint) {
        require(flags == 0, Failure::InvalidValue).map(|()| machine().is_initialized = true)
    }
    fn cuGetErrorName(code: c_int, out: *mut *const c_char) {
        out.write(error_name(code).as_ptr());
        Ok(())
    }
    fn cuDeviceGetCount(out: *mut c_int) {
        initialized().map(|()| out.write(GPUS))
    }
    fn cuDeviceGet(out: *mut c_int, ordinal: c_int) {
        known(ordinal).map(|gpu| out.write(gpu))
    }
    fn cuDeviceGetName(out: *mut u8, room: c_int, gpu: c_int) {
        known(gpu).and_then(|_| put_text("Stand-in", out, room))
    }
    fn cuDeviceGetPCIBusId(out: *mut u8, room: c_int, gpu: c_int) {
        put_text(&bus_id(known(gpu)?), out, room)
    }
    fn cuDevicePrimaryCtxRetain(out: *mut usize, gpu: c_int) {
        known(gpu).map(|gpu| out.write(gpu as usize + 1))
    }
    fn cuCtxPushCurrent_v2(context: usize) {
        known(context as c_int - 1).map(|gpu| CURRENT.with_borrow_mut(|stack| stack.push(gpu)))
    }
    fn cuCtxPopCurrent_v2(out: *mut usize) {
        let popped = CURRENT.with_borrow_mut(Vec::pop).ok_or(Failure::InvalidContext);
        popped.map(|gpu| out.write(gpu as usize + 1))
    }
    fn cuMemAlloc_v2(out: *mut usize, len: usize) {
        machine().allocate(Some(current()?), len).map(|address| out.write(address))
    }
    fn cuMemFree_v2(address: usize) {
        current().and_then(|_| machine().free(address))
    }
    fn cuMemHostAlloc(out: *mut usize, len: usize, _flags: c_uint) {
        current().and_then(|_| machine().allocate(None, len)).map(|address| out.write(address))
    }
    fn cuMemFreeHost(address: usize) {
        current().and_then(|_| machine().free(address))
    }
    fn cuPointerGetAttribute(out: *mut c_int, attribute: c_int, address: usize) {
        initialized()?;
        machine().attribute(attribute, address).map(|value| out.write(value))
    }
    fn cuPointerSetAttribute(_value: *const c_uint, attribute: c_int, _address: usize) {
        require(attribute == 6, Failure::InvalidValue)
    }
    fn cuMemGetHandleForAddressRange(out: *mut c_int, at: usize, len: usize, kind: c_int, flags: u64) {
        current()?;
        let is_aligned = (at | len).is_multiple_of(sys::getpagesize() as usize);
        require(is_aligned && kind == 1 && flags == 0, Failure::InvalidValue)?;
        machine().export(at, len, true).map(|(fd, _)| out.write(fd))
    }
    fn cuStreamCreate(out: *mut usize, flags: c_uint) {
        machine().create_stream(flags).map(|stream| out.write(stream))
    }
    fn cuStreamDestroy_v2(stream: usize) {
        machine().destroy_stream(stream)
    }
    fn cuStreamSynchronize(stream: usize) {
        machine().synchronize(stream)
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        machine().upload(to, Source::Bytes(from), len, stream)
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        machine().download(to, from, len, stream)
    }
    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        machine().upload(to, Source::Repeated(byte), len, stream)
    }
}
