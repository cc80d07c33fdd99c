//! The structs that rdma-core exchanges with Linux and with mlx5, under their headers' names.
//!
//! A test has the C compiler compare each with the system's header.

/// Declares C structs. One may leave out the last fields of the struct that its text names. A field
/// whose name starts with `_` stands for any that the fake does not use. A struct without a text is
/// newer than Debian 12's headers.
macro_rules! structs {
    ($($name:ident $($c:literal)? { $($field:ident: $ty:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[derive(zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)]
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $field: $ty,)* }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        /// The layouts as C expressions that must be true.
        #[cfg(test)]
        pub(crate) fn layouts() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let names: &[&str] = &[$($c)?];
                for c in names {
                    claims.push(format!("sizeof(struct {c}) >= {}", size_of::<$name>()));
                    $(
                        let field = stringify!($field);
                        if !field.starts_with('_') {
                            let offset = std::mem::offset_of!($name, $field);
                            let size = size_of::<$ty>();
                            claims.push(format!("offsetof(struct {c}, {field}) == {offset}"));
                            claims.push(format!("sizeof(((struct {c} *)0)->{field}) == {size}"));
                        }
                    )*
                }
            )*
            claims
        }
    };
}

pub(crate) mod cm;
pub(crate) mod drivers;
pub(crate) mod mlx5;
pub(crate) mod verbs;

#[cfg(test)]
mod tests {
    use std::{
        env,
        io::Write,
        path::Path,
        process::{Command, Stdio},
    };

    const HEADERS: [&str; 8] = [
        "rdma/rdma_user_cm.h",
        "rdma/ib_user_verbs.h",
        "rdma/rdma_user_ioctl_cmds.h",
        "rdma/mlx5-abi.h",
        "rdma/bnxt_re-abi.h",
        "rdma/irdma-abi.h",
        "rdma/erdma-abi.h",
        "rdma/efa-abi.h",
    ];

    fn assert_in_c(headers: &[&str], claims: &[Vec<String>]) {
        let mut source = String::from("#include <stddef.h>\n");
        for header in headers {
            if !Path::new("/usr/include").join(header).exists() {
                let lack = format!("the comparison with C needs <{header}>");
                assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "{lack}");
                let _ = writeln!(std::io::stderr(), "skipped: {lack}");
                return;
            }
            source += &format!("#include <{header}>\n");
        }
        for claim in claims.concat() {
            source += &format!("_Static_assert({claim}, \"{claim}\");\n");
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }

    #[test]
    fn the_kernel_s_structs_are_those_of_the_headers() {
        let claims = [super::verbs::layouts(), super::drivers::layouts(), super::cm::layouts()];
        assert_in_c(&HEADERS, &claims);
    }

    #[test]
    fn the_card_s_structs_are_those_of_mlx5dv() {
        assert_in_c(&["infiniband/mlx5dv.h"], &[super::mlx5::layouts()]);
    }
}
