// A ROM that runs the static Linux executable on the disk, with the one argument ARGUMENT. Bochs
// would take longer to boot Linux than to run the test. There are no exception handlers, so any
// fault stops the emulator, which then logs the registers.
// clang-format off
#define AT(label) (0xFFFF0000 + (label - rom))
#define STACK 0x400000  // just below the program
#define IMAGE 0x2000000  // the disk's SECTORS sectors
#define HEAP 0x4000000

rom:
  // Addresses map to themselves, in four pages of 1 GiB that are marked as accessed and dirty.
pages:
  .quad AT(gigabytes) + 0x23
  .balign 4096, 0
gigabytes:
  .quad 0xE3, 0x400000E3, 0x800000E3, 0xC00000E3
descriptors:
  .quad 0, 0x00209B0000000000  // 64-bit code
descriptor_table:
  .word 15
  .long AT(descriptors)
argument:
  .asciz ARGUMENT
shutdown:
  .ascii "Shutdown"

  .code16
real_mode:
  lgdtl %cs:descriptor_table - rom
  mov $0x40620, %eax  // PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
  mov %eax, %cr4
  mov $AT(pages), %eax
  mov %eax, %cr3
  mov $0xC0000080, %ecx  // EFER
  mov $0x101, %eax  // long mode, syscall
  xor %edx, %edx
  wrmsr
  mov $0x80000023, %eax  // paging, protection, and a native FPU
  mov %eax, %cr0
  ljmpl $8, $AT(long_mode)

  .code64
long_mode:
  mov $0xC0000082, %ecx  // LSTAR
  mov $AT(system_call), %eax
  wrmsr
  xor %ecx, %ecx
  mov $0xE7, %eax  // the registers of x87, SSE, AVX and AVX-512
  xsetbv
  fninit

  // Read the disk, a sector at a time.
  mov $IMAGE, %edi
  xor %ebx, %ebx
1:mov $0x1F2, %dx  // the six ATA registers from here: count, address, mode, command
  movabs $0x20E000000001, %rax
  mov %ebx, %ecx
  shl $8, %ecx
  or %rcx, %rax
  .rept 5
  out %al, %dx; shr $8, %rax; inc %edx
  .endr
  out %al, %dx
2:in %dx, %al
  test $0x80, %al  // busy
  jnz 2b
  mov $0x1F0, %dx
  mov $256, %ecx
  rep insw
  inc %ebx
  cmp $SECTORS, %ebx
  jne 1b

  // Copy the ELF segments into memory, which starts as zeros.
  mov $IMAGE, %ebx
  mov 32(%rbx), %rbp  // e_phoff
  add %rbx, %rbp
  movzwl 56(%rbx), %edx  // e_phnum
  mov %rbp, %rax
  mov %edx, %r8d
1:cmpl $1, (%rax)  // PT_LOAD
  jne 2f
  mov 8(%rax), %rsi  // p_offset
  add %rbx, %rsi
  mov 16(%rax), %rdi  // p_vaddr
  mov 32(%rax), %rcx  // p_filesz
  rep movsb
2:add $56, %rax
  dec %r8d
  jnz 1b

  // The stack of a new process, last word first.
  mov $STACK, %esp
  lea argument(%rip), %rax
  push $0; push $0  // AT_NULL
  push %rbp; push $3  // AT_PHDR
  push %rdx; push $5  // AT_PHNUM
  push $4096; push $6  // AT_PAGESZ
  push %rbx; push $25  // AT_RANDOM
  push $0; push $0; push %rax; push %rax; push $2  // no environment, argv, argc
  xor %edx, %edx
  jmp *24(%rbx)  // e_entry

  // The few calls that glibc cannot do without. Only %rax and %r11 are free to use, and the
  // caller may have data just below its stack pointer.
system_call:
  mov %rsp, %r11
  lea -128(%rsp), %rsp
  push %r11; push %rcx; push %rdx; push %rsi
  cmp $1, %eax; je write
  cmp $10, %eax; je succeed  // mprotect
  cmp $12, %eax; je brk
  cmp $158, %eax; je arch_prctl
  cmp $231, %eax; je exit_group
  mov $-38, %rax  // ENOSYS
return:
  pop %rsi; pop %rdx; pop %rcx; pop %rsp
  jmp *%rcx

write:
  mov %rdx, %rax
  mov %rdx, %rcx
  mov $0xE9, %dx  // Bochs's standard output
  rep outsb
  jmp return

brk:
  mov $HEAP, %eax
  test %rdi, %rdi
  cmovnz %rdi, %rax
  jmp return

arch_prctl:  // taken to be ARCH_SET_FS
  mov $0xC0000100, %ecx
  mov %esi, %eax
  xor %edx, %edx
  wrmsr
succeed:
  xor %eax, %eax
  jmp return

exit_group:
  lea shutdown(%rip), %rsi
  mov $8, %ecx
  mov $0x8900, %dx
  rep outsb

  .org 0xFFF0  // where the processor starts
  .code16
  jmp real_mode
  .org 0x10000
