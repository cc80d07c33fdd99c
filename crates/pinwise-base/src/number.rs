//! Whole numbers and sizes as people type them, on the command line and in Python. An error says
//! what is wrong, and the caller puts the setting's name before it.

/// A whole number: decimal, with leading zeros too, or hexadecimal after `0x`.
pub fn integer(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x', ..] => (&text[2..], 16),
        _ => (&text[..], 10),
    };
    u64::from_str_radix(digits, radix).map_err(|cause| format!("not a whole number: {cause}"))
}

/// A TCP or connection manager port.
pub fn port(text: &str) -> Result<u16, String> {
    integer(text)?.try_into().map_err(|_| "a port is at most 65535".to_owned())
}

/// A number of bytes. `8k`, `8K`, `8Ki`, `8KB` and `8KiB` are all 8192. With such a unit it may have a
/// fraction, as the sizes in messages do, and is then rounded to a byte.
pub fn size(text: &str) -> Result<u64, String> {
    let refusal = || "not a size such as 4096, 8k or 1MiB".to_owned();
    let text = text.trim().to_ascii_lowercase();
    if let Ok(bytes) = integer(&text) {
        return Ok(bytes);
    }
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[digits.len()..] {
        "" | "b" => 0,
        "k" | "ki" | "kb" | "kib" => 10,
        "m" | "mi" | "mb" | "mib" => 20,
        "g" | "gi" | "gb" | "gib" => 30,
        "t" | "ti" | "tb" | "tib" => 40,
        _ => return Err(refusal()),
    };
    let bytes = if shift > 0 && digits.contains('.') {
        let number = digits.trim().parse().ok().filter(|number: &f64| number.is_sign_positive());
        let bytes = number.ok_or_else(refusal)? * (1_u64 << shift) as f64;
        (bytes < u64::MAX as f64).then_some(bytes.round() as u64)
    } else {
        integer(digits)?.checked_mul(1 << shift)
    };
    bytes.ok_or_else(|| "too large".to_owned())
}
