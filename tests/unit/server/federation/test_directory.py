"""A federation directory's invitation, certificate renewal and queue retention."""

import os
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from tests.support.files import read_files
from ucda.common.protocol.invitation import Address, Invitation
from ucda.server.federation.certificates import get_remaining_validity
from ucda.server.federation.directory import MAX_ENDED_RUNS, Federation


@pytest.fixture
def federation(tmp_path):
    return Federation.create(tmp_path / "fed", Address("localhost", 8443), None)


def test_invitation_fingerprint_covers_every_trusted_field(federation, tmp_path):
    invitation = federation.invitation
    fields = invitation.model_dump()
    other_federation = Federation.create(tmp_path / "other", Address("localhost", 1), None)
    other_fields = other_federation.invitation.model_dump()
    for key in fields:
        assert Invitation(**fields | {key: other_fields[key]}).fingerprint != invitation.fingerprint
    assert Invitation(**fields | {"authority": fields["authority"] + other_fields["authority"]}) == invitation


def test_certificate_renewal_keeps_old_invitations_valid_and_is_idempotent(federation):
    certificates = federation.certificates
    certificates.issue_authority(timedelta(days=100))
    certificates.issue_server("localhost", timedelta(days=10))
    old_invitation = federation.invitation
    federation.renew_certificates()
    assert get_remaining_validity(certificates.server_certificate_file).days == 89
    assert get_remaining_validity(certificates.authority_certificate_file).days > 3600
    assert Invitation.read(federation.invitation_file).fingerprint == old_invitation.fingerprint

    policy_builder = PolicyBuilder().store(Store([old_invitation.certificate]))
    verifier = policy_builder.build_server_verifier(x509.DNSName("localhost"))
    server_certificate = x509.load_pem_x509_certificate(certificates.server_certificate_file.read_bytes())
    assert verifier.verify(server_certificate, [])

    files_before = read_files(federation.directory)
    federation.renew_certificates()
    assert read_files(federation.directory) == files_before


def test_delete_old_runs_keeps_open_runs_and_the_latest_ended_runs(federation, tmp_path):
    queued_runs = [federation.get_queued_run(f"{index:032x}") for index in range(MAX_ENDED_RUNS + 3)]
    for index, queued_run in enumerate(queued_runs):
        queued_run.submit(tmp_path)
        if index:
            queued_run.record_outcome("finished")
            os.utime(queued_run.directory / "outcome", (index, index))
    federation.delete_old_runs()
    expected = [True, False, False] + [True] * MAX_ENDED_RUNS
    assert [queued_run.directory.exists() for queued_run in queued_runs] == expected
