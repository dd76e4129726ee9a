"""Operations on D,H,W,C volumes. Every back end runs them on the host."""
