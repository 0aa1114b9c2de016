//! Replaces a function that loaded libraries import, for those libraries alone.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

/// The tags of the dynamic section, from `elf.h`.
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_JMPREL: i64 = 23;

/// `Elf64_Dyn`.
#[repr(C)]
struct Dynamic {
    tag: i64,
    value: u64,
}

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: u64,
    info: u64,
    _addend: i64,
}

struct Request<'a> {
    library: &'a str,
    name: &'a CStr,
    function: *mut c_void,
    is_done: bool,
}

/// Has each loaded library whose path contains `library` call `function` in place of the one with
/// this name. Returns whether there was such a library.
///
/// # Safety
///
/// `function` must be able to stand in for the other, on any thread.
pub unsafe fn replace(library: &str, name: &CStr, function: *mut c_void) -> bool {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, request: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library that stays loaded during this call, and `request`
        // is the one below.
        unsafe {
            let (info, request) = (&*info, &mut *request.cast::<Request<'_>>());
            let path = (!info.dlpi_name.is_null()).then(|| CStr::from_ptr(info.dlpi_name));
            if path.is_some_and(|path| path.to_string_lossy().contains(request.library)) {
                request.is_done |= replace_in(info, request).is_some();
            }
        }
        0
    }
    let mut request = Request { library, name, function, is_done: false };
    // SAFETY: the request outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut request).cast()) };
    request.is_done
}

/// # Safety
///
/// `info` must describe a loaded library.
unsafe fn replace_in(info: &dl_phdr_info, request: &Request<'_>) -> Option<()> {
    let base = info.dlpi_addr;
    // SAFETY: these are the tables by which the loader itself has linked the library. The dynamic
    // section ends with the tag 0, and each relocation names an entry of the symbol table.
    let (slot, headers) = unsafe {
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let entries = (0..).map(|n| &*((base + dynamic.p_vaddr) as *const Dynamic).add(n));
        let entries = Vec::from_iter(entries.take_while(|entry| entry.tag != 0));
        let value = |tag| entries.iter().find(|entry| entry.tag == tag).map(|entry| entry.value);
        // Some loaders have added the base to these, and some have not.
        let address = |tag| value(tag).map(|at| if at < base { base + at } else { at });
        let (symbols, names) =
            (address(DT_SYMTAB)? as *const Elf64_Sym, address(DT_STRTAB)? as *const c_char);
        let count = value(DT_PLTRELSZ)? as usize / size_of::<Relocation>();
        let relocations = slice::from_raw_parts(address(DT_JMPREL)? as *const Relocation, count);
        let name = |relocation: &Relocation| {
            let symbol = &*symbols.add((relocation.info >> 32) as usize);
            CStr::from_ptr(names.add(symbol.st_name as usize))
        };
        (base + relocations.iter().find(|one| name(one) == request.name)?.offset, headers)
    };
    // SAFETY: the call touches no memory.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let page_of = |address: u64| address - address % page_bytes;
    // The loader makes the whole pages of this segment read-only once it has filled them.
    let is_sealed = headers.iter().any(|&Elf64_Phdr { p_type, p_vaddr, p_memsz, .. }| {
        let pages = page_of(base + p_vaddr)..page_of(base + p_vaddr + p_memsz);
        p_type == libc::PT_GNU_RELRO && pages.contains(&slot)
    });
    let protect = |access| {
        // SAFETY: the page is the library's data, and stays readable.
        !is_sealed || unsafe { libc::mprotect(page_of(slot) as _, page_bytes as _, access) } == 0
    };
    protect(libc::PROT_READ | libc::PROT_WRITE).then_some(())?;
    // SAFETY: the slot is an aligned, writable pointer, through which the library calls.
    unsafe { AtomicPtr::from_ptr(slot as *mut *mut c_void) }.store(request.function, SeqCst);
    protect(libc::PROT_READ);
    Some(())
}
