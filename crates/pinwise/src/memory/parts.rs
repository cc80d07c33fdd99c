//! What can be posted: buffers, ranges of shared memory, and scatter or gather lists of them.
//!
//! The traits decide at compile time which memory a device may read and which it may write. They
//! are sealed, because the worker's `unsafe` code trusts their implementations. All of this is
//! inlined into a post.

use std::{fmt, marker::PhantomData, ops::RangeBounds};

use super::{
    Assembly, Buffer, Exposed, Frozen,
    in_flight::InFlightWriter,
    slot::{Slot, SlotRef},
    within,
};
use crate::Result;

/// A gather list (SGEs): memory that a send or write takes its bytes from.
///
/// | Type | Meaning |
/// |---|---|
/// | [`Buffer`] | Its bytes in use. It comes back in the completion |
/// | `&`[`Frozen`], `&`[`Exposed`], a [`Part`] of either | Kept alive until the device is done |
/// | `&[u8]`, `&[u8; N]` | Copied at once. The whole message must fit the [inline size](crate::ConnectionConfig::inline) |
/// | `()` | No bytes |
/// | A tuple, array, `Vec` or `Option` of these, or a slice of `Frozen`, `Exposed` or `Part` | A gather list, within the connection's [segments](crate::ConnectionConfig::send_segments) |
#[diagnostic::on_unimplemented(
    note = "post a `Buffer` by value, or a `Frozen` or `Exposed` by reference"
)]
pub trait Source: Memory {}

/// A scatter list (SGEs): memory that a receive, read or atomic puts bytes into.
///
/// It is a [`Buffer`], an `&`[`Exposed`] or a [`Part`] of one or of an [`Assembly`], `()`, or a
/// scatter list of these in any form that [`Source`] takes.
#[diagnostic::on_unimplemented(
    note = "a device may write only a `Buffer` that it is given, or `Exposed` memory"
)]
pub trait Sink: Memory {}

/// The SGEs of a work request: any [`Source`] or [`Sink`]. Only pinwise implements these traits.
#[doc(alias("SGE", "ibv_sge", "sg_list"))]
pub trait Memory: Pieces {}

impl<T: Pieces> Memory for T {}

/// Seals [`Memory`], as other crates cannot name it. Its methods meet the same pieces in the same
/// order.
pub trait Pieces {
    /// Shows each piece, so that the request can be checked and its SGEs built.
    fn visit(&self, visitor: impl FnMut(Piece<'_>));

    /// Its piece, if it has exactly one and can tell that cheaply.
    #[inline(always)]
    fn only(&self) -> Option<Piece<'_>> {
        None
    }

    /// Gives each piece to the queue that it is posted on.
    fn hand_over(self, writer: &mut InFlightWriter<'_>);
}

/// One entry of a scatter or gather list.
// It is `pub` only because `Pieces` names it. The wrapper keeps `Kind` and the slots private.
#[allow(missing_debug_implementations)]
#[derive(Clone, Copy)]
pub struct Piece<'a>(pub(super) Kind<'a>);

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    /// A `Buffer`. It has no range here, since a send covers its length and a receive its capacity.
    Owned(&'a Slot),
    /// The queue takes a reference of its own, so the caller's borrow can end with the post.
    Shared(Span<'a>),
    /// In no MR, so it can only be copied and sent inline.
    Borrowed(&'a [u8]),
}

/// A range within a shared slot.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) slot: &'a SlotRef,
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// One SGE: a borrowed range of a [`Frozen`], an [`Exposed`] or an [`Assembly`], to post. The
/// borrow ends with the post.
#[doc(alias("SGE", "ibv_sge"))]
pub struct Part<'a, T> {
    span: Span<'a>,
    /// A span looks the same whatever it is of. `T` decides whether it is a source or a sink.
    of: PhantomData<&'a T>,
}

impl<'a, T> Part<'a, T> {
    #[inline]
    pub(super) fn new(whole: Span<'a>, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, whole.len)?;
        let span =
            Span { offset: whole.offset + range.start, len: range.end - range.start, ..whole };
        Ok(Self { span, of: PhantomData })
    }

    #[inline]
    fn span(&self) -> Span<'a> {
        self.span
    }
}

// Not derived, as that would require `T: Clone`, which an `Assembly` is not.
impl<T> Clone for Part<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Part<'_, T> {}

impl<T> fmt::Debug for Part<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("len", &self.span.len).finish()
    }
}

impl Pieces for Buffer {
    #[inline(always)]
    fn visit(&self, mut visitor: impl FnMut(Piece<'_>)) {
        visitor(Piece(Kind::Owned(self.slot())));
    }

    #[inline(always)]
    fn only(&self) -> Option<Piece<'_>> {
        Some(Piece(Kind::Owned(self.slot())))
    }

    #[inline(always)]
    fn hand_over(self, writer: &mut InFlightWriter<'_>) {
        writer.own(self);
    }
}

impl Source for Buffer {}
impl Sink for Buffer {}

// Only shared memory can be posted as a slice: a `Buffer` cannot be moved out of a borrow.
macro_rules! shared {
    ($($form:ty, $item:ty: $($role:ident)+;)*) => {$(
        impl Pieces for $form {
            #[inline(always)]
            fn visit(&self, mut visitor: impl FnMut(Piece<'_>)) {
                visitor(Piece(Kind::Shared(self.span())));
            }

            #[inline(always)]
            fn only(&self) -> Option<Piece<'_>> {
                Some(Piece(Kind::Shared(self.span())))
            }

            #[inline(always)]
            fn hand_over(self, writer: &mut InFlightWriter<'_>) {
                writer.share(self.span());
            }
        }

        impl Pieces for &[$item] {
            fn visit(&self, mut visitor: impl FnMut(Piece<'_>)) {
                self.iter().for_each(|item| visitor(Piece(Kind::Shared(item.span()))));
            }

            #[inline(always)]
            fn only(&self) -> Option<Piece<'_>> {
                let [item] = self else { return None };
                Some(Piece(Kind::Shared(item.span())))
            }

            #[inline]
            fn hand_over(self, writer: &mut InFlightWriter<'_>) {
                self.iter().for_each(|item| writer.share(item.span()));
            }
        }

        $(impl $role for $form {} impl $role for &[$item] {})+
    )*};
}

// A `Frozen` is no sink, as slices of it may exist. An `Assembly` is no source, as a request may be
// writing those bytes.
shared! {
    &Frozen, Frozen: Source;
    &Exposed, Exposed: Source Sink;
    Part<'_, Frozen>, Part<'_, Frozen>: Source;
    Part<'_, Exposed>, Part<'_, Exposed>: Source Sink;
    Part<'_, Assembly>, Part<'_, Assembly>: Sink;
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $form:ty;)*) => {$(
        impl<$($generics)*> Pieces for $form {
            #[inline(always)]
            fn visit(&self, mut visitor: impl FnMut(Piece<'_>)) {
                visitor(Piece(Kind::Borrowed(&self[..])));
            }

            #[inline(always)]
            fn only(&self) -> Option<Piece<'_>> {
                Some(Piece(Kind::Borrowed(&self[..])))
            }

            #[inline(always)]
            // There is nothing to keep alive: the bytes were copied when the request was staged.
            fn hand_over(self, _: &mut InFlightWriter<'_>) {}
        }

        impl<$($generics)*> Source for $form {}
    )*};
}

borrowed! {
    [] &[u8];
    [const N: usize] &[u8; N];
}

macro_rules! lists {
    ($([$($generics:tt)*] $form:ty;)*) => {$(
        impl<T: Memory, $($generics)*> Pieces for $form {
            #[inline]
            fn visit(&self, mut visitor: impl FnMut(Piece<'_>)) {
                self.iter().for_each(|item| item.visit(&mut visitor));
            }

            #[inline(always)]
            fn only(&self) -> Option<Piece<'_>> {
                let [item] = self.as_slice() else { return None };
                item.only()
            }

            #[inline]
            fn hand_over(self, writer: &mut InFlightWriter<'_>) {
                self.into_iter().for_each(|item| item.hand_over(writer));
            }
        }

        impl<T: Source, $($generics)*> Source for $form {}
        impl<T: Sink, $($generics)*> Sink for $form {}
    )*};
}

lists! {
    [const N: usize] [T; N];
    [] Vec<T>;
    [] Option<T>;
}

macro_rules! tuples {
    ($($($item:ident $index:tt)*;)*) => {$(
        impl<$($item: Memory),*> Pieces for ($($item,)*) {
            #[inline(always)]
            fn visit(&self, mut _visitor: impl FnMut(Piece<'_>)) {
                $(self.$index.visit(&mut _visitor);)*
            }

            #[inline(always)]
            fn hand_over(self, _writer: &mut InFlightWriter<'_>) {
                $(self.$index.hand_over(_writer);)*
            }
        }

        impl<$($item: Source),*> Source for ($($item,)*) {}
        impl<$($item: Sink),*> Sink for ($($item,)*) {}
    )*};
}

// The first, empty row is `()`. It uses neither parameter, hence their underscores.
tuples! {
    ;
    A 0 B 1;
    A 0 B 1 C 2;
    A 0 B 1 C 2 D 3;
}
