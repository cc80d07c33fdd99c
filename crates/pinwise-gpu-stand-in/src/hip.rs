//! The calls of `hip_runtime_api.h`, version 6, that pinwise makes, and one of HSA's.

use std::{
    ffi::{c_char, c_int, c_uint},
    mem,
};

use crate::machine::{
    COUNTS, CURRENT, Failure, GPUS, Outcome, Source, bus_id, current, error_name, exports, machine,
    put_text, require,
};

const HSA_STATUS_ERROR: c_int = 0x1000;

/// A failure stays as the thread's last error until it is taken.
fn finish(outcome: Outcome) -> c_int {
    let Err(failure) = outcome else { return 0 };
    COUNTS.with_borrow_mut(|counts| counts.last_error = failure as c_int);
    failure as c_int
}

fn finish_hsa(outcome: Outcome) -> c_int {
    outcome.map_or(HSA_STATUS_ERROR, |()| 0)
}

fn known(gpu: c_int) -> Outcome<c_int> {
    require((0..GPUS).contains(&gpu), Failure::InvalidDevice).map(|()| gpu)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: c_int) -> *const c_char {
    error_name(code).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> c_int {
    COUNTS.with_borrow_mut(|counts| mem::take(&mut counts.last_error))
}

exports! {
    finish_hsa;

    fn hsa_amd_portable_export_dmabuf(at: usize, len: usize, fd: *mut c_int, offset: *mut u64) {
        let exported = machine().export(at, len, false)?;
        fd.write(exported.0);
        offset.write(exported.1);
        Ok(())
    }
}

exports! {
    finish;

    fn hipInit(flags: c_uint) {
        require(flags == 0, Failure::InvalidValue)
    }
    fn hipRuntimeGetVersion(out: *mut c_int) {
        out.write(60_342_134);
        Ok(())
    }
    fn hipGetDeviceCount(out: *mut c_int) {
        out.write(GPUS);
        Ok(())
    }
    fn hipDeviceGet(out: *mut c_int, ordinal: c_int) {
        known(ordinal).map(|gpu| out.write(gpu))
    }
    fn hipDeviceGetName(out: *mut u8, room: c_int, gpu: c_int) {
        known(gpu).and_then(|_| put_text("Stand-in", out, room))
    }
    fn hipDeviceGetPCIBusId(out: *mut u8, room: c_int, gpu: c_int) {
        put_text(&bus_id(known(gpu)?).to_lowercase(), out, room)
    }
    fn hipGetDevice(out: *mut c_int) {
        out.write(current().unwrap_or(0));
        Ok(())
    }
    fn hipSetDevice(gpu: c_int) {
        known(gpu).map(|gpu| CURRENT.set(vec![gpu]))
    }
    fn hipMalloc(out: *mut usize, len: usize) {
        machine().allocate(Some(current()?), len).map(|address| out.write(address))
    }
    fn hipFree(address: usize) {
        machine().free(address)
    }
    fn hipHostMalloc(out: *mut usize, len: usize, _flags: c_uint) {
        machine().allocate(None, len).map(|address| out.write(address))
    }
    fn hipHostFree(address: usize) {
        machine().free(address)
    }
    fn hipPointerGetAttribute(out: *mut c_int, attribute: c_int, address: usize) {
        machine().attribute(attribute, address).map(|value| out.write(value))
    }
    fn hipStreamCreateWithFlags(out: *mut usize, flags: c_uint) {
        machine().create_stream(flags).map(|stream| out.write(stream))
    }
    fn hipStreamDestroy(stream: usize) {
        machine().destroy_stream(stream)
    }
    fn hipStreamSynchronize(stream: usize) {
        machine().synchronize(stream)
    }
    fn hipMemcpyHtoDAsync(to: usize, from: usize, len: usize, stream: usize) {
        machine().upload(to, Source::Bytes(from), len, stream)
    }
    fn hipMemcpyDtoHAsync(to: usize, from: usize, len: usize, stream: usize) {
        machine().download(to, from, len, stream)
    }
    fn hipMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        machine().upload(to, Source::Repeated(byte), len, stream)
    }
}
