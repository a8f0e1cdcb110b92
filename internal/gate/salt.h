// The salts of a credit's stamp, which keep a word of zeros from wiping out the word that it
// multiplies. They are the fractions of the square roots of the first eight primes, and are
// part of the wire version.
#ifndef KEEL_GATE_SALT_H
#define KEEL_GATE_SALT_H

#define KEEL_SALT_0 0x6a09e667f3bcc908ull
#define KEEL_SALT_1 0xbb67ae8584caa73bull
#define KEEL_SALT_2 0x3c6ef372fe94f82bull
#define KEEL_SALT_3 0xa54ff53a5f1d36f1ull
#define KEEL_SALT_4 0x510e527fade682d1ull
#define KEEL_SALT_5 0x9b05688c2b3e6c1full
#define KEEL_SALT_6 0x1f83d9abfb41bd6bull
#define KEEL_SALT_7 0x5be0cd19137e2179ull

#endif
