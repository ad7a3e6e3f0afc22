//! The primitive types that frames are made of.

/// The longest short string. Encoders cut what is longer.
pub const SHORT_STRING_MAX: usize = 255;

/// The unread part of some input. Each read gives `None` if the input ends too early.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn short_string(&mut self) -> Option<&'a [u8]> {
        let length = self.u8()?;
        self.0.split_off(..usize::from(length))
    }

    #[inline]
    pub fn long_string(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.0.split_off(..length as usize)
    }
}

#[inline]
pub(super) fn cut_short(text: &[u8]) -> &[u8] {
    &text[..text.len().min(SHORT_STRING_MAX)]
}

#[inline]
pub(super) fn put_short_string(out: &mut Vec<u8>, text: &[u8]) {
    let text = cut_short(text);
    out.push(text.len() as u8);
    // The default exchange's name is empty, and is not worth a call to memcpy.
    if !text.is_empty() {
        out.extend_from_slice(text);
    }
}

#[inline]
pub(super) fn put_long_string(out: &mut Vec<u8>, text: &[u8]) {
    out.extend_from_slice(&(text.len() as u32).to_be_bytes());
    out.extend_from_slice(text);
}

/// Writes what `fill` appends, behind its length.
#[inline]
pub(super) fn put_sized(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    fill(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}
