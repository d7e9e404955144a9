! Copies DBCSR's matrices of every type and symmetry into smm and back, and compares them with dense twins.
program dbcsr_copies
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use dbcsr_api
  use smm_matrices
  use smm_matrices_dbcsr
  implicit none
#ifdef SMM_DBCSR_MPI
  include "mpif.h"
#endif
  integer, parameter :: types(4) = [dbcsr_type_real_8, dbcsr_type_real_4, dbcsr_type_complex_8, dbcsr_type_complex_4]
  integer, parameter :: square(*) = [2, 3, 0, 2, 3, 3, 2, 0, 2], other(*) = [0, 3, 3, 2, 2]
  character(*), parameter :: symmetries = "NSAHK"
  character(40) :: label = ""
  integer :: comm = 0, rank = 0, ranks = 1, grid_rows, t, s, error

#ifdef SMM_DBCSR_MPI
  call MPI_Init_thread(MPI_THREAD_FUNNELED, t, error)
  comm = MPI_COMM_WORLD
  call MPI_Comm_size(comm, ranks, error)
  call MPI_Comm_rank(comm, rank, error)
#endif
  call dbcsr_init_lib(comm)
  do grid_rows = 1, ranks
    if (mod(ranks, grid_rows) /= 0) cycle
    do t = 1, size(types)
      do s = 1, len(symmetries)
        write(label, "(a, i0, a, i0, 2a)") "grid rows ", grid_rows, ", type ", types(t), ", ", symmetries(s:s)
        call there_and_back(types(t), symmetries(s:s))
      end do
      call rectangular(types(t))
    end do
  end do
  grid_rows = 1
  label = "special cases"
  call products()
  call refusals()
  call dbcsr_finalize_lib()
#ifdef SMM_DBCSR_MPI
  call MPI_Finalize(error)
#endif
  if (rank == 0) print "(a)", "all copies are right"

contains

  subroutine there_and_back(type, symmetry)
    integer, intent(in) :: type
    character, intent(in) :: symmetry
    type(dbcsr_type) :: given, whole, half, flipped
    type(smm_matrix) :: a
    complex(real64), allocatable :: dense(:, :), unrelated(:, :)
    character(10) :: name

    call make(given, dense, type, symmetry, square, square, seed=1)
    call make(whole, unrelated, type, "N", square, square, seed=2)
    call make(half, unrelated, type, symmetry, square, square, seed=3)
    call ok(smm_matrix_from_dbcsr(a, given))
    call expect_in_smm(a, dense, type)
    call ok(smm_matrix_to_dbcsr(a, whole))
    call expect(whole, dense, "both triangles")
    call ok(smm_matrix_to_dbcsr(a, half))
    call expect(half, dense, "one triangle")
    call dbcsr_get_info(half, name=name)
    call require(dbcsr_get_matrix_type(half) == symmetry .and. name == "twin", "the target keeps what it is")

    ! DBCSR must be able to go on with what it got.
    call dbcsr_copy(flipped, whole)
    call expect(flipped, dense, "copied by DBCSR")
    call dbcsr_release(flipped)
    call dbcsr_reserve_all_blocks(whole)
    call expect(whole, dense, "with more blocks")

    ! DBCSR itself must read the symmetry as the module does.
    call dbcsr_desymmetrize(given, whole)
    call expect(whole, dense, "desymmetrized")

    ! A transpose has the lower triangle. A shallow one's blocks are only marked as transposed.
    call dbcsr_transposed(flipped, given)
    call ok(smm_matrix_from_dbcsr(a, flipped))
    call expect_in_smm(a, transpose(dense), type)
    call dbcsr_release(flipped)
    if (index("NS", symmetry) > 0 .and. ranks == 1) then
      call dbcsr_transposed(flipped, given, shallow_data_copy=.true.)
      call ok(smm_matrix_from_dbcsr(a, flipped))
      call expect_in_smm(a, transpose(dense), type)
      call dbcsr_release(flipped)
    end if

    call dbcsr_clear(given)
    call ok(smm_matrix_from_dbcsr(a, given))
    call ok(smm_matrix_to_dbcsr(a, half))
    call require(dbcsr_get_num_blocks(half) == 0, "no blocks")
    call ok(smm_matrix_to_dbcsr(a, whole))
    call dbcsr_reserve_all_blocks(whole)
    call expect(whole, 0 * dense, "blocks after none")
    call ok(smm_matrix_free(a))
    call dbcsr_release(given)
    call dbcsr_release(whole)
    call dbcsr_release(half)
  end subroutine

  subroutine rectangular(type)
    integer, intent(in) :: type
    type(dbcsr_type) :: given, flipped
    type(smm_matrix) :: a
    complex(real64), allocatable :: dense(:, :), unrelated(:, :)

    call make(given, dense, type, "N", square, other, seed=4)
    call make(flipped, unrelated, type, "N", other, square, seed=5)
    call ok(smm_matrix_from_dbcsr(a, given))
    call ok(smm_matrix_transpose(a, a))
    call ok(smm_matrix_to_dbcsr(a, flipped))
    call expect(flipped, transpose(dense), "rectangular")
    call ok(smm_matrix_from_dbcsr(a, flipped))  ! On one rank, its data is in order.
    call expect_in_smm(a, transpose(dense), type)
    call ok(smm_matrix_free(a))
    call dbcsr_release(given)
    call dbcsr_release(flipped)
  end subroutine

  ! DBCSR multiplies what the module wrote, and the module reads what DBCSR multiplied and filtered.
  subroutine products()
    type(dbcsr_type) :: given, theirs
    type(smm_matrix) :: a, b
    real(real64) :: full, threshold, kept, apart
    complex(real64), allocatable :: dense(:, :)
    complex(real64), parameter :: one = 1, zero = 0
    integer :: s

    do s = 1, len(symmetries)
      call make(given, dense, dbcsr_type_complex_8, symmetries(s:s), square, square, seed=6)
      call dbcsr_create(theirs, template=given, matrix_type="N")
      call ok(smm_matrix_from_dbcsr(a, given))
      call ok(smm_matrix_to_dbcsr(a, given))
      call dbcsr_multiply("N", "N", one, given, given, zero, theirs)
      call expect(theirs, matmul(dense, dense), "DBCSR's product, " // symmetries(s:s))
      call ok(smm_matrix_multiply(a, a, a))
      call expect_in_smm(a, matmul(dense, dense), dbcsr_type_complex_8)
      call ok(smm_matrix_from_dbcsr(a, theirs))
      call expect_in_smm(a, matmul(dense, dense), dbcsr_type_complex_8)

      ! Filtering leaves holes in DBCSR's data. No norm is near the threshold, since their squares are integers.
      call ok(smm_matrix_norm(a, full))
      threshold = sqrt(aint(full**2 / count(square > 0)**2) + 0.5_real64)
      call ok(smm_matrix_filter(a, a, threshold))
      call dbcsr_filter(theirs, threshold)
      call ok(smm_matrix_from_dbcsr(b, theirs))
      call ok(smm_matrix_norm(a, kept))
      call ok(smm_matrix_add(a, b, b, beta=-1.0_real64))
      call ok(smm_matrix_norm(b, apart))
      call require(apart == 0 .and. kept > 0 .and. kept + 1 < full, "filtered")
      call dbcsr_release(given)
      call dbcsr_release(theirs)
    end do
    call ok(smm_matrix_free(a))
    call ok(smm_matrix_free(b))
  end subroutine

  subroutine refusals()
    type(dbcsr_type) :: given, never, wrong
    type(smm_matrix) :: a, empty
    complex(real64), allocatable :: dense(:, :), unrelated(:, :)
    integer :: owner

    call make(given, dense, dbcsr_type_real_8, "N", square, square, seed=7)
    call ok(smm_matrix_from_dbcsr(a, given))
    call refused(smm_matrix_from_dbcsr(a, never), "dbcsr_create")
    call refused(smm_matrix_to_dbcsr(a, never), "dbcsr_create")
    call require(smm_matrix_to_dbcsr(empty, given) == SMM_MATRIX_BAD_HANDLE, "an empty handle")
    call require(smm_matrix_from_dbcsr(a, given, device="abacus") /= SMM_MATRIX_OK, "an unknown device")
    call expect(given, dense, "after a refusal")

    call make(wrong, unrelated, dbcsr_type_real_4, "N", square, square, seed=8)
    call refused(smm_matrix_to_dbcsr(a, wrong), "type of element")
    call dbcsr_release(wrong)
    call refused(smm_matrix_from_dbcsr(a, wrong), "dbcsr_create")
    call refused(smm_matrix_to_dbcsr(a, wrong), "dbcsr_create")
    call make(wrong, unrelated, dbcsr_type_real_8, "N", square, square(size(square):1:-1), seed=8)
    call refused(smm_matrix_to_dbcsr(a, wrong), "block sizes")
    call expect(wrong, unrelated, "after a refusal")
    call dbcsr_release(wrong)

    ! Only one rank knows that the matrix has a block pending.
    call dbcsr_clear(given)
    call dbcsr_get_stored_coordinates(given, 1, 1, owner)
    if (rank == owner) call dbcsr_put_block(given, 1, 1, real(dense(:2, :2)))
    call refused(smm_matrix_from_dbcsr(a, given), trim(merge("dbcsr_finalize", "failed on rank", rank == owner)))
    call refused(smm_matrix_to_dbcsr(a, given), trim(merge("dbcsr_finalize", "failed on rank", rank == owner)))
    call dbcsr_finalize(given)
    call expect_in_smm(a, dense, dbcsr_type_real_8)

    if (ranks > 1) then
      call ok(smm_matrix_from_blocks(empty, pack(square, square > 0), pack(square, square > 0), &
                                     spread(1, 1, count(square > 0) + 1), [integer ::], [real(real64) ::]))
      call refused(smm_matrix_to_dbcsr(empty, given), "other ranks")
      call dbcsr_replicate_all(given)
      call require(smm_matrix_from_dbcsr(a, given) == SMM_MATRIX_BAD_ARGUMENT, "a replicated source")
      call ok(smm_matrix_to_dbcsr(a, given))
      call expect(given, dense, "a target that was replicated")
    end if
    call dbcsr_release(given)
  end subroutine

  ! Elements are small integers, so all is exact. The seed also chooses the distribution.
  subroutine make(matrix, dense, type, symmetry, row_sizes, col_sizes, seed)
    type(dbcsr_type), intent(inout) :: matrix
    complex(real64), allocatable, intent(out) :: dense(:, :)
    integer, intent(in) :: type, row_sizes(:), col_sizes(:), seed
    character, intent(in) :: symmetry
    type(dbcsr_distribution_type) :: distribution
    integer, pointer :: grid(:, :), row_ranks(:), col_ranks(:), heights(:), widths(:)
    complex(real64), allocatable :: values(:, :)
    integer :: i, j, row, col, owner

    allocate(grid(0:grid_rows - 1, 0:ranks / grid_rows - 1))
    grid = reshape([(i, i = 0, ranks - 1)], shape(grid), order=[2, 1])
    allocate(row_ranks, source=[(mod(i * i / 3 + seed, grid_rows), i = 1, size(row_sizes))])
    allocate(col_ranks, source=[(mod(i / 2 + seed / 2, ranks / grid_rows), i = 1, size(col_sizes))])
    allocate(heights, source=row_sizes)
    allocate(widths, source=col_sizes)
    call dbcsr_distribution_new(distribution, group=comm, pgrid=grid, row_dist=row_ranks, col_dist=col_ranks)
    call dbcsr_create(matrix, "twin", distribution, symmetry, heights, widths, data_type=type)
    call dbcsr_distribution_release(distribution)
    deallocate(grid, row_ranks, col_ranks, heights, widths)

    dense = reshape([(cmplx(mod(i * i + seed, 19) - 9, mod(7 * i + seed, 13) - 6, real64), &
                      i = 1, sum(row_sizes) * sum(col_sizes))], [sum(row_sizes), sum(col_sizes)])
    if (type == dbcsr_type_real_8 .or. type == dbcsr_type_real_4) dense = real(dense)
    if (symmetry /= "N") dense = dense + mirror(dense, symmetry)
    do row = size(row_sizes), 1, -1  ! So DBCSR's data is not in the order of its index.
      do col = 1, size(col_sizes)
        i = sum(row_sizes(:row - 1))
        j = sum(col_sizes(:col - 1))
        if (mod(row * col + seed + merge(row, 0, symmetry == "N"), 3) == 0) then
          dense(i + 1:i + row_sizes(row), j + 1:j + col_sizes(col)) = 0
          cycle
        end if
        call dbcsr_get_stored_coordinates(matrix, row, col, owner)
        if (owner /= rank .or. (symmetry /= "N" .and. row > col)) cycle
        values = dense(i + 1:i + row_sizes(row), j + 1:j + col_sizes(col))
        if (type == dbcsr_type_real_8) call dbcsr_put_block(matrix, row, col, real(values))
        if (type == dbcsr_type_real_4) call dbcsr_put_block(matrix, row, col, real(values, real32))
        if (type == dbcsr_type_complex_8) call dbcsr_put_block(matrix, row, col, values)
        if (type == dbcsr_type_complex_4) call dbcsr_put_block(matrix, row, col, cmplx(values, kind=real32))
      end do
    end do
    call dbcsr_finalize(matrix)
  end subroutine

  function mirror(dense, symmetry)
    complex(real64), intent(in) :: dense(:, :)
    character, intent(in) :: symmetry
    complex(real64), allocatable :: mirror(:, :)
    mirror = merge(-1, 1, index("AK", symmetry) > 0) * transpose(dense)
    if (index("HK", symmetry) > 0) mirror = conjg(mirror)
  end function

  ! Each block must be on the rank, and in the triangle, where DBCSR looks for it.
  subroutine expect(matrix, dense, what)
    type(dbcsr_type), intent(inout) :: matrix
    complex(real64), intent(in) :: dense(:, :)
    character(*), intent(in) :: what
    type(dbcsr_iterator_type) :: iterator
    real(real64), pointer :: d(:, :)
    real(real32), pointer :: s(:, :)
    complex(real64), pointer :: z(:, :)
    complex(real32), pointer :: c(:, :)
    complex(real64), allocatable :: found(:, :), values(:, :)
    integer :: row, col, i, j, owner

    call dbcsr_verify_matrix(matrix)
    allocate(found, source=0 * dense)
    call dbcsr_iterator_start(iterator, matrix)
    do while (dbcsr_iterator_blocks_left(iterator))
      select case (dbcsr_get_data_type(matrix))
      case (dbcsr_type_real_8)
        call dbcsr_iterator_next_block(iterator, row, col, d, row_offset=i, col_offset=j)
        values = d
      case (dbcsr_type_real_4)
        call dbcsr_iterator_next_block(iterator, row, col, s, row_offset=i, col_offset=j)
        values = s
      case (dbcsr_type_complex_8)
        call dbcsr_iterator_next_block(iterator, row, col, z, row_offset=i, col_offset=j)
        values = z
      case default
        call dbcsr_iterator_next_block(iterator, row, col, c, row_offset=i, col_offset=j)
        values = c
      end select
      call dbcsr_get_stored_coordinates(matrix, row, col, owner)
      call require(owner == rank .and. (row <= col .or. .not. dbcsr_has_symmetry(matrix)), what // ": a block's place")
      found(i:i + size(values, 1) - 1, j:j + size(values, 2) - 1) = values
      if (dbcsr_has_symmetry(matrix) .and. row /= col) then
        found(j:j + size(values, 2) - 1, i:i + size(values, 1) - 1) = mirror(values, dbcsr_get_matrix_type(matrix))
      end if
    end do
    call dbcsr_iterator_stop(iterator)
    call require(all(total(found) == dense), what)
  end subroutine

  ! This reads the handle without the module, so that a fault cannot cancel on the way back.
  subroutine expect_in_smm(a, dense, type)
    type(smm_matrix), intent(in) :: a
    complex(real64), intent(in) :: dense(:, :)
    integer, intent(in) :: type
    real(real64) :: d(size(dense))
    real(real32) :: s(size(dense))
    complex(real64) :: z(size(dense)), found(size(dense, 1), size(dense, 2))
    complex(real32) :: c(size(dense))
    integer, allocatable :: heights(:), widths(:), indptr(:), indices(:)
    integer :: rows, cols, row, position, start, i, j, m, n

    call ok(smm_matrix_info(a, block_rows=rows, block_cols=cols))
    allocate(heights(rows), widths(cols), indptr(rows + 1), indices(rows * cols))
    call ok(smm_matrix_sizes(a, heights, widths))
    d = 0
    s = 0
    z = 0
    c = 0
    if (type == dbcsr_type_real_8) call ok(smm_matrix_to_blocks(a, indptr, indices, d))
    if (type == dbcsr_type_real_4) call ok(smm_matrix_to_blocks(a, indptr, indices, s))
    if (type == dbcsr_type_complex_8) call ok(smm_matrix_to_blocks(a, indptr, indices, z))
    if (type == dbcsr_type_complex_4) call ok(smm_matrix_to_blocks(a, indptr, indices, c))
    z = z + d + s + c
    found = 0
    start = 0
    do row = 1, rows
      do position = indptr(row), indptr(row + 1) - 1
        i = sum(heights(:row - 1))
        j = sum(widths(:indices(position) - 1))
        m = heights(row)
        n = widths(indices(position))
        found(i + 1:i + m, j + 1:j + n) = reshape(z(start + 1:start + m * n), [m, n])
        start = start + m * n
      end do
    end do
    call require(all(total(found) == dense) .and. any(dense /= 0), "in smm")
  end subroutine

  function total(part)
    complex(real64), intent(in) :: part(:, :)
    complex(real64) :: total(size(part, 1), size(part, 2))
    total = part
#ifdef SMM_DBCSR_MPI
    call MPI_Allreduce(part, total, size(part), MPI_DOUBLE_COMPLEX, MPI_SUM, comm, error)
#endif
  end function

  subroutine ok(status)
    integer, intent(in) :: status
    call require(status == SMM_MATRIX_OK, smm_matrix_message())
  end subroutine

  subroutine refused(status, words)
    integer, intent(in) :: status
    character(*), intent(in) :: words
    call require(status == SMM_MATRIX_BAD_ARGUMENT .and. index(smm_matrix_message(), words) > 0, &
                 "not refused with '" // words // "': " // smm_matrix_message())
  end subroutine

  subroutine require(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (holds) return
    print "(3a)", trim(label), ": ", what
    error stop 1
  end subroutine

end program
