//! Guest memory in which every access lies in one region. Rings and descriptor tables do, and
//! `vm-memory`'s general path, which stitches regions together, is most of the cost of a request.

use std::iter::FusedIterator;
use std::sync::Arc;

use vm_memory::guest_memory::GuestMemorySliceIterator;
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap,
    GuestMemoryRegion, GuestMemoryResult, MmapRegion, Permissions, VolatileMemory, VolatileSlice,
};

pub struct Contiguous(pub Arc<GuestMemoryMmap>);

/// The bytes at `address`, if one region has them all. There is usually just one region.
#[inline(always)]
pub fn find(
    memory: &GuestMemoryMmap,
    address: GuestAddress,
    len: usize,
) -> Option<VolatileSlice<'_>> {
    memory.iter().find_map(|region| {
        let offset = usize::try_from(address.0.checked_sub(region.start_addr().0)?).ok()?;
        let mapping: &MmapRegion = region;
        mapping.as_volatile_slice().subslice(offset, len).ok()
    })
}

struct OneSlice<'a>(Option<VolatileSlice<'a>>);

impl<'a> Iterator for OneSlice<'a> {
    type Item = GuestMemoryResult<VolatileSlice<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl FusedIterator for OneSlice<'_> {}

impl<'a> GuestMemorySliceIterator<'a, ()> for OneSlice<'a> {
    #[inline]
    fn stop_on_error(self) -> GuestMemoryResult<impl Iterator<Item = VolatileSlice<'a>>> {
        Ok(self.0.into_iter())
    }
}

impl GuestMemory for Contiguous {
    type PhysicalMemory = GuestMemoryMmap;
    type Bitmap = ();

    fn check_range(&self, address: GuestAddress, len: usize, _: Permissions) -> bool {
        find(&self.0, address, len).is_some()
    }

    #[inline(always)]
    fn get_slices<'a>(
        &'a self,
        address: GuestAddress,
        len: usize,
        _: Permissions,
    ) -> GuestMemoryResult<impl GuestMemorySliceIterator<'a, ()>> {
        match find(&self.0, address, len) {
            None => Err(GuestMemoryError::InvalidGuestAddress(address)),
            slice => Ok(OneSlice(slice)),
        }
    }
}
