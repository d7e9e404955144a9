! What only the Fortran module can get wrong. It runs with floating-point traps, and OpenMP.
module checks
  use smm_matrices
  implicit none
  double precision :: rate = 2
contains

  subroutine expect(is_true, what)
    logical, intent(in) :: is_true
    character(*), intent(in) :: what
    if (.not. is_true) print *, "wrong: ", what, "; ", smm_matrix_message()
  end subroutine

  subroutine ok(status)
    integer, intent(in) :: status
    call expect(status == SMM_MATRIX_OK, "a status")
  end subroutine

  subroutine refused(status, words)
    integer, intent(in) :: status
    character(*), intent(in) :: words
    call expect(status < 0 .and. index(smm_matrix_message(), words) > 0, words)
  end subroutine

  double precision function growth(x)
    double precision, intent(in) :: x
    growth = exp(rate * x)
  end function

  ! Each thread has its own matrices and its own messages, and all read one matrix.
  subroutine work(shared, number)
    type(smm_matrix), intent(in) :: shared
    integer, intent(in) :: number
    type(smm_matrix) :: own
    double precision :: trace
    character(20) :: words
    write (words, "(a, i0, a)") "(1) is ", number + 1, ";"
    call refused(smm_matrix_from_blocks(own, [1], [1], [1, 2], [number + 1], [1d0]), trim(words))
    call ok(smm_matrix_from_blocks(own, [2], [2], [1, 2], [1], number * [1d0, 0d0, 0d0, 1d0]))
    call ok(smm_matrix_multiply(own, shared, own))
    call ok(smm_matrix_trace(own, trace))
    call expect(nint(trace) == 5 * number, "a thread's product")
    call ok(smm_matrix_free(own))
  end subroutine

end module

program user
  use, intrinsic :: ieee_arithmetic
  use checks
  implicit none
  type(smm_matrix) :: a, b, c
  double precision :: data(4) = [1, 2, 3, 4], wide(8) = 0, x, y
  complex(kind(1d0)) :: z(4) = 0
  complex :: single(4) = [(1, 1), (0, 0), (0, 0), (2, 0)]
  integer :: indptr(2), indices(1), type, i
  logical :: traps, flags(size(ieee_usual))

  ! The first call, which starts Python, comes from several threads at once.
  !$omp parallel num_threads(4)
  call ok(smm_matrix_synchronize())
  !$omp end parallel
  call ok(smm_matrix_from_blocks(a, [2], [2], [1, 2], [1], data, device="cpu   "))
  !$omp parallel do num_threads(4)
  do i = 1, 100
    call work(a, i)
  end do

  call ok(smm_matrix_from_blocks(b, [2], [2], [0, 1], [0], data, column_major=.false., one_based=.false.))
  call ok(smm_matrix_multiply(a, b, c, op_b="t"))
  call ok(smm_matrix_multiply(a, b, c, alpha=2.0, beta=-1_8, op_a="T"))
  call ok(smm_matrix_to_blocks(c, indptr, indices, wide))
  call expect(all(nint(wide) == [7, 20, 5, 22, 0, 0, 0, 0]) .and. all(indptr == [1, 2]), "the conventions")

  call ok(smm_matrix_scale(a, c, (0d0, 2d0)))
  call ok(smm_matrix_to_blocks(c, indptr, indices, z))
  call expect(all(nint(z%im) == 2 * data), "a complex factor")
  call ok(smm_matrix_from_blocks(c, [2], [2], [1, 2], [1], z%im))
  call ok(smm_matrix_to_blocks(c, indptr, indices, z%re))
  call expect(all(nint(z%re) == 2 * data .and. nint(z%im) == 2 * data), "sections that the compiler copies")
  call ok(smm_matrix_from_blocks(c, [2], [2], [1, 2], [1], single))
  call ok(smm_matrix_info(c, type=type))
  call ok(smm_matrix_trace(c, x, imaginary=y))
  call expect(type == SMM_MATRIX_COMPLEX64 .and. nint(x) == 3 .and. nint(y) == 1, "single precision")
  call ok(smm_matrix_from_blocks(c, [2], [2], [1, 1], [integer ::], [real ::]))

  call ok(smm_matrix_from_blocks(c, [2], [2], [1, 2], [1], [0d0, 1d0, 1d0, 0d0]))
  call ok(smm_matrix_function(c, c, growth, 1d-12))
  call ok(smm_matrix_trace(c, x))
  call expect(abs(x - 2 * cosh(rate)) < 1d-9, "a function")

  call refused(smm_matrix_to_blocks(a, indptr, indices, wide(::2)), "data is not contiguous")
  call refused(smm_matrix_from_blocks(c, [2], [2], [1, 2, 2], [1], data), "indptr must have 2 values")
  call refused(smm_matrix_from_blocks(c, [2], [2], [1, 2], [1], data, owners=[0, 0]), "owners must have 1")
  call refused(smm_matrix_to_blocks(a, indptr(:0), indices, wide), "indptr has 0 values")
  call refused(smm_matrix_scale(a, c, "2"), "alpha must be an integer, or")
  call ok(smm_matrix_free(b))
  call refused(smm_matrix_density(a, c, 1d0, 1d-6, s=b), "s is empty")

  ! An overflow, and then infinity minus infinity.
  call ok(smm_matrix_scale(a, c, 1d300))
  call ok(smm_matrix_multiply(c, c, c))
  call ok(smm_matrix_add(c, c, c, beta=-1))
  call ok(smm_matrix_trace(c, x))
  call ieee_get_halting_mode(ieee_overflow, traps)
  call ieee_get_flag(ieee_usual, flags)
  call expect(ieee_is_nan(x) .and. traps .and. .not. any(flags), "the traps")
  print "(a)", "all is well"
end program
