//! Sets of flags for the public API. Unlike those of `bitflags`, they name no other crate's types
//! and hold no unknown bits, so their numbers stay ours to change.

macro_rules! flags {
    ($(#[$doc:meta])* pub struct $set:ident: $bits:ty {
        $($(#[$flag_doc:meta])* const $flag:ident = $value:expr;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $set($bits);

        impl $set {
            $($(#[$flag_doc])* pub const $flag: Self = Self($value);)*

            /// None of the flags.
            #[inline]
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Whether it has none.
            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Whether it has all of `other`.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Whether it has any of `other`.
            #[inline]
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// As `|`, for constants.
            #[inline]
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// Adds or removes `other`.
            #[inline]
            pub fn set(&mut self, other: Self, on: bool) {
                *self = if on { *self | other } else { *self - other };
            }

            /// The names of its flags, as the constants are spelled.
            pub fn names(self) -> impl Iterator<Item = &'static str> {
                let all = [$((stringify!($flag), Self::$flag),)*];
                all.into_iter().filter_map(move |(name, flag)| self.contains(flag).then_some(name))
            }
        }

        impl std::ops::BitOr for $set {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                self.union(other)
            }
        }

        impl std::ops::BitOrAssign for $set {
            #[inline]
            fn bitor_assign(&mut self, other: Self) {
                *self = self.union(other);
            }
        }

        impl std::ops::BitAnd for $set {
            type Output = Self;

            #[inline]
            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }

        impl std::ops::Sub for $set {
            type Output = Self;

            #[inline]
            fn sub(self, other: Self) -> Self {
                Self(self.0 & !other.0)
            }
        }

        impl std::fmt::Debug for $set {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({})", stringify!($set), Vec::from_iter(self.names()).join(" | "))
            }
        }
    };
}

pub(crate) use flags;

#[cfg(test)]
mod tests {
    use crate::Access;

    #[test]
    fn behave_as_sets() {
        let mut access = Access::READ | Access::ATOMIC;
        assert_eq!(format!("{access:?}"), "Access(READ | ATOMIC)");
        let changing = Access::WRITE | Access::ATOMIC;
        assert!(access.intersects(changing) && !access.contains(changing));
        assert_eq!((access & changing, access - changing), (Access::ATOMIC, Access::READ));
        access.set(changing, true);
        assert_eq!(access, Access::all());
        access.set(Access::all(), false);
        assert!(access.is_empty());
    }
}
