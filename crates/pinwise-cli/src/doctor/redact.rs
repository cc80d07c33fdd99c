//! Takes what identifies a host out of a failure's text, which is meant to be pasted in public.
//! Errors name addresses, GIDs and interfaces, and libmlx5 puts the host's name in its messages.

use std::{
    env, fs,
    net::{IpAddr, SocketAddr},
};

pub(super) struct Redactor {
    /// Each name, longest first, and what stands in its place.
    names: Vec<(String, &'static str)>,
}

impl Redactor {
    pub(super) fn for_this_host() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let short_host = host.split('.').next().unwrap_or_default().to_owned();
        let mut names = vec![(host, "<host>"), (short_host, "<host>")];
        names.extend(env::var("HOME").ok().filter(|home| home != "/").map(|home| (home, "<home>")));
        // An interface's name can hold its hardware address.
        for interface in fs::read_dir("/sys/class/net").into_iter().flatten().flatten() {
            names.push((interface.file_name().to_string_lossy().into(), "<interface>"));
        }
        Self::new(names)
    }

    fn new(mut names: Vec<(String, &'static str)>) -> Self {
        names.retain(|(name, _)| !name.is_empty());
        names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        Self { names }
    }

    pub(super) fn apply(&self, text: &str) -> String {
        let mut clean = String::new();
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            let starts_word = !clean.ends_with(is_in_word);
            let secret = starts_word.then(|| self.secret_at(rest)).flatten();
            let (len, shown) = secret.unwrap_or((first.len_utf8(), &rest[..first.len_utf8()]));
            clean += shown;
            rest = &rest[len..];
        }
        clean
    }

    /// The length of the secret that `text` starts with, and what stands in its place.
    fn secret_at(&self, text: &str) -> Option<(usize, &'static str)> {
        let is_whole = |secret: &str| !text[secret.len()..].starts_with(is_in_word);
        let run = text.split(|c: char| !c.is_ascii_hexdigit() && c != ':' && c != '.').next()?;
        // A colon or a full stop at its end may be the sentence's.
        let address = [run, run.trim_end_matches([':', '.'])].into_iter().find(|run| {
            is_whole(run) && (run.parse::<IpAddr>().is_ok() || run.parse::<SocketAddr>().is_ok())
        });
        if let Some(address) = address {
            return Some((address.len(), "<address>"));
        }
        let found = self.names.iter().find(|(name, _)| text.starts_with(name) && is_whole(name));
        found.map(|(name, shown)| (name.len(), *shown))
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_names_go_and_the_rest_stays() {
        let names = [("db", "<host>"), ("db.example.org", "<host>"), ("lo", "<interface>")];
        let redactor = Redactor::new(names.map(|(name, shown)| (name.into(), shown)).into());
        for (text, clean) in [
            ("cannot reach 192.0.2.1:7471: refused", "cannot reach <address>: refused"),
            ("at [2001:db8::1]:7471, or 192.0.2.1.", "at [<address>]:7471, or <address>."),
            ("Gid(::ffff:192.0.2.1) Gid(fe80::2:c9ff)", "Gid(<address>) Gid(<address>)"),
            ("mlx5: db.example.org: lost on lo, db", "mlx5: <host>: lost on <interface>, <host>"),
        ] {
            assert_eq!(redactor.apply(text), clean);
        }
        let plain = "access::a_key: byte 3 is 0xdb, é, in 1.5s (rig.rs:120)";
        assert_eq!(redactor.apply(plain), plain);
    }
}
