use cipher::PAGE_LEN;

/// Reusable room for pages in the clear. It is wiped when it is dropped or outgrown.
#[derive(Default)]
pub struct Buffer(Vec<u8>);

impl Buffer {
    /// `len` bytes of unspecified content. They start on a page of memory, since the kernel pins each that it copies from.
    pub fn take(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len + PAGE_LEN {
            *self = Self(vec![0; len.next_multiple_of(PAGE_LEN) + PAGE_LEN]);
        }
        let start = self.0.as_ptr().align_offset(PAGE_LEN);
        &mut self.0[start..start + len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.0.fill(0);
        zeroize::optimization_barrier(&self.0[..]);
    }
}
