/* Keeps the loader from starting the Go runtime, so that internal/guest can. */
SECTIONS {
  .keel_go_constructor : {
    HIDDEN(keel_go_constructor = .);
    KEEP(*go.o(.init_array))
  }
}
INSERT BEFORE .init_array;
