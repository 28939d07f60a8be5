/* Arm's MPS2 board with the AN386 image, a Cortex-M4F, as QEMU emulates it. A board with little
 * memory at address 0 takes the address of other memory as the symbol `constants`. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 1M
  CONSTANTS (r) : ORIGIN = DEFINED(constants) ? constants : 1M, LENGTH = 3M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
ENTRY(reset)

SECTIONS {
  .text : {
    LONG(stack_top)
    KEEP(*(.vectors))
    *(.text*)
  } > FLASH
  .rodata : { *(.rodata*) } > CONSTANTS
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : ALIGN(8) {
    data_start = .;
    *(.data*)
    data_end = .;
  } > RAM AT > FLASH
  data_image = LOADADDR(.data);
  .bss : ALIGN(8) {
    *(.bss*)
    . = ALIGN(8);
    bss_end = .;
  } > RAM
  stack_top = bss_end + 16K;
}
